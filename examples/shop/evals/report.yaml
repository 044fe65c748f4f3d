name: Builds the weekly report
evalSpec:
  steps:
    - {type: user, text: Report on week 12.}
    - {type: nodeAssertion, nodeType: function, count: 1}
    - {type: nodeAssertion, nodeId: summarise, path: "result.items[0].title", value: Teapot}
    - type: smartAssertion
      nodeId: summarise
      path: result.headline
      evaluationCriteria: Says what sold best.
