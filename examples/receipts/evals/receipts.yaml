tests:
  - name: Files the total
    dataset: receipts.csv
    messages:
      - {text: Please file this., images: "{{photo}}"}
    expect:
      called_tool: {name: file_expense, where: {total: "{{total}}"}}

  - name: Sends a large bill for review
    history:
      - {role: user, content: I need to claim my hotel.}
      - {role: assistant, content: Please send a photo of the bill.}
    messages:
      - {images: photos/hotel.png}
    expect:
      contains: [258.50 euros, manager]

  - name: Files nothing without a receipt
    message: Please file my lunch.
    expect:
      no_tools: [file_expense]
      contains: photo
