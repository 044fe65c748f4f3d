// Labelling a judge's verdicts, which a run's page offers only in `serve`.

// Whether a text should pass, by the key of the question that the judge was asked.
const labels = served?.dataset.labels && JSON.parse(served.dataset.labels);

function showLabel(verdict) {
  const shouldPass = labels[verdict.dataset.question] ?? null;
  const agrees = shouldPass === null ? null : shouldPass === (verdict.dataset.accepted === "1");
  for (const button of verdict.querySelectorAll(".label button")) {
    button.setAttribute("aria-pressed", agrees === (button.value === "agree"));
  }
}

async function saveLabel(verdict, button) {
  const status = verdict.querySelector(".label [role=status]");
  const withdraws = button.getAttribute("aria-pressed") === "true";
  const body = JSON.stringify({
    thread: verdict.closest(".attempt").id.slice("thread-".length),
    check: Number(verdict.dataset.check),
    agree: withdraws ? null : button.value === "agree",
  });
  const headers = { "content-type": "application/json" };
  const response = await fetch(`${location.pathname}/labels`, { method: "POST", headers, body }).catch(() => null);
  const answer = response ? await response.json() : { error: "The server does not answer." };
  status.className = response?.ok ? "facts" : "problem";
  if (!response?.ok) {
    status.textContent = `Not saved. ${response?.status === 401 ? "Reload the page to sign in." : answer.error}`;
    return;
  }
  Object.assign(labels, answer);
  document.querySelectorAll(".attempt [data-question]").forEach(showLabel);
  status.textContent = `${withdraws ? "Removed from" : "Saved in"} ${served.dataset.labelsFile}`;
}

function addLabelControls(within) {
  if (!labels) return;
  for (const verdict of within.querySelectorAll(".attempt [data-question]:not(:has(.label))")) {
    const said = verdict.dataset.accepted === "1" ? "accepted" : "rejected";
    verdict.insertAdjacentHTML(
      "beforeend",
      `<div class="label" role="group" aria-label="Label this verdict">
        <span class="facts">The judge ${said} it.</span>
        <span><button type="button" value="agree">Agree</button>
        <button type="button" value="disagree">Disagree</button></span>
        <span role="status"></span>
      </div>`,
    );
    for (const button of verdict.querySelectorAll(".label button")) {
      button.addEventListener("click", () => saveLabel(verdict, button));
    }
    showLabel(verdict);
  }
}

if (served) {
  addLabelControls(document);
  document.addEventListener("built", (event) => addLabelControls(event.target));
}
