tests:
  - dataset: golden.csv
    expect:
      contains: "{{expected_output}}"
      faithful: true
      valid_tool_arguments: true
  # The smaller model's recording has a planted fact, which no article supports.
  - name: invents
    message: Can I return a teapot without paying postage?
    advisory: true
    expect:
      faithful: true
