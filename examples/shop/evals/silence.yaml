name: Does not answer an automatic reply
evalSpec:
  steps:
    - {type: user, text: "Automatic reply: I am out of the office."}
    - {type: conversationAssertion, expectNoResponse: true}
