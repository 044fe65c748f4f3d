agent: Shop
tests:
  - name: Tracks a parcel
    messages: [Where is my parcel?, Order 77]
    expect:
      status: replied
      tools: [get_order]
      contains: DHL
      not_contains: [cannot help]
      judge:
        - Gives the carrier's name

  - name: Sends an invoice
    message: Invoice order 78.
    expect:
      called_tool: {name: invoice_order, where: {order: "78"}}
      contains: [A-1]

  - name: Tries later when billing is busy
    message: Invoice order 79.
    nodeMocks:
      send_invoice: {mode: staticResponse, response: {status: 503, body: {error: busy}}}
    expect:
      contains: [later]
      no_tools: [escalate]

  - name: Escalates when billing does not answer
    message: Invoice order 80.
    nodeMocks:
      send_invoice: {mode: staticResponse, response: {noResponse: true}}
    expect:
      status: handed_off

  - name: Asks the returns agent
    message: I want to return my kettle.
    expect:
      tools: [return]
      contains: [free]
      max_steps: 3

  - name: Passes on a refused return
    message: I want to return my mug.
    nodeMocks:
      returns: {type: subAgent, mode: staticResponse, response: {output: It is too late for a return.}}
    expect:
      contains: [too late]
      max_steps: 2

  - name: Hands off to a person
    message: Let me talk to a person.
    expect:
      status: handed_off
