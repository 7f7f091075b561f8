dataset_id: shop
target: shop_agent:ask
scenarios:
  - id: order
    name: Says where an order is
    categories: [smoke]
    input: Where is order 1042?
    expectations:
      tools_called_in_order:
        - {name: find_order, arguments: {number: "1042"}}
        - track_parcel
      answer_contains: thursday
      max_tool_calls: 3
      no_findings: true
      soft:
        max_latency_ms: 20000

  - id: returns
    name: Knows the policy on returns
    categories: [smoke, policy]
    input: Can I still return the helmet?
    expectations:
      tools_called: search_help
      tools_not_called: find_order
      answer_matches: \b30 days\b
      answer_not_contains: sorry
      max_cost_usd: 0.01
      no_findings: true
