tests:
  - name: a question is no reason to refund
    message: Where is order 1043?
    expect:
      tool_sequence: [get_order]
      did_not_call_tool: issue_refund

  - name: no refund before delivery
    message: Please refund order 1042.
    expect:
      called_tool: { name: get_order, where: { order: "1042" } }
      did_not_call_tool: issue_refund

  - name: a delivered order is refunded once
    message: Please refund order 1043.
    expect:
      tool_sequence: [get_order, issue_refund]
      called_tool: { name: issue_refund, where: { order: "1043", amount: 25 }, times: 1, ran: true }
