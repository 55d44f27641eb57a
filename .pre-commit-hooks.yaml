- id: gpuflaky-lint
  name: gpuflaky lint
  description: Find hard-wired devices, and GPU skips with no issue.
  entry: gpuflaky lint
  language: python
  types: [python]
  # The command spreads many files over processes itself.
  require_serial: true
