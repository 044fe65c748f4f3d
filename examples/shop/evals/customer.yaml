name: A hurried customer finds the parcel
evalSpec:
  advisory: true
  steps:
    - {type: simulatedUser, goal: Learn who carries order 77, persona: In a hurry, maxTurns: 3}
    - {type: nodeAssertion, nodeId: get_order, operator: gte, count: 1}
