- id: agentic-test-cassette-check
  name: cassettes are whole and hold no credential
  entry: agentic-test cassette check
  language: python
  files: (^|/)cassettes/.*\.json$
