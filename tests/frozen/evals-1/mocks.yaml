send_invoice:
  type: webhook
  mode: staticResponse
  response: {status: 200, body: {invoice: A-1}}
