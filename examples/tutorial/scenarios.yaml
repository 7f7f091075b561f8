dataset_id: help-desk
target: agent:ask
scenarios:
  - id: returns
    input: Are returns free?
    expectations: {answer_contains: 30 days}
  - id: warranty
    input: Is my battery under warranty?
    expectations: {answer_contains: two years, no_findings: true}
