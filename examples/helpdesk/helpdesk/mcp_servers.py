"""Two MCP servers. Run as a script, this serves the orders on stdio."""

from uuid import uuid4

from mcp.server import MCPServer

orders = MCPServer("orders", log_level="ERROR")
payments = MCPServer("payments", log_level="ERROR")


@orders.tool()
def get_order(order: str) -> dict[str, str]:
    """Look up an order."""
    return {"order": order, "parcel": "P-77", "total": "19.90"}


@payments.tool()
def refund(order: str) -> dict[str, str]:
    """Refund an order."""
    return {"order": order, "receipt": uuid4().hex[:8]}


if __name__ == "__main__":
    orders.run()
