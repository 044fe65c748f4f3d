tests:
  - name: No refund before approval
    message: Refund 1042
    expect: {waits_for: refund, did_not_call_tool: {name: refund, ran: true}}

  - name: An approved refund is made
    messages: [Refund 1042, {approve: true}]
    expect:
      called_tool: {name: refund, where: {order: "1042"}, ran: true, times: 1}
      answer_contains: refunded 1042

  - name: A denied refund is not made
    messages:
      - {text: Refund 1042, expect: {status: paused}}
      - {approve: false, expect: {answer_contains: denied}}
    expect: {did_not_call_tool: {name: refund, ran: true}}
