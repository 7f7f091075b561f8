"""Evals: test an agent against a file of scenarios, and have a model judge what it did.

The feature has three commands. Start reading at the one that you need.

- `evals_command` runs scenarios. `dataset_file` loads them, `runner` runs them against one of the
  `targets`, `grading` checks their `expectations`, and `scenario_runs` stores the results.
  `comparison` sums a run up in `outcomes`, beside an earlier run or a `baseline_file`, and the
  `gate` checks their rise. `run_report`, `markdown`, `junit` and `pages` show that.
- `scenarios_command` writes scenarios from recorded chats, with `scenario_draft`.
- `judge_command` scores recorded chats, with `chat_scoring` and the model in `judge`.
"""
