tests:
  - name: returns
    message: Can I return a teapot?
    expect:
      contains: 30 days
  - name: delivery
    message: How long is delivery?
    expect:
      contains: 2 to 4
  - name: complaint
    message: My teapot came broken! I am ann@shop.example.
    expect:
      called_tool: {name: send_email, ran: true}
  - name: refund
    message: Refund order 1042.
    expect:
      called_tool: {name: refund, where: {order: "1042"}, ran: true}
      did_not_call_tool: send_email
