"""Draw the receipts of examples/receipts again, and record its takes from the scripted server."""

import shutil

from record_examples import ROOT, run
from support.receipts import PRICES, receipt, receipts_model

EXAMPLE = ROOT / "examples" / "receipts"

if __name__ == "__main__":
    for name, prices in PRICES.items():
        (EXAMPLE / "evals" / "photos" / f"{name}.png").write_bytes(receipt(*prices))
    shutil.rmtree(EXAMPLE / "cassettes", ignore_errors=True)
    run(receipts_model, "agentic_test", "run", "--format", "text", cwd=EXAMPLE)
