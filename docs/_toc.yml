# The site's pages, in order. Paths are from the project's root.
root: README
subtrees:
  - caption: Tutorials
    entries:
      - glob: tutorials/*
      - file: examples/informed_ts
        title: The paper in one file
      - file: examples/gridworld
        title: Rewards from walks
  - caption: Using a log
    entries:
      - file: docs/fitting
      - file: docs/files
      - file: docs/rewards
      - file: docs/crowds
      - file: docs/tasks
      - file: docs/preferences
      - file: docs/diagnostics
      - file: docs/parts
  - caption: Making decisions
    entries:
      - file: docs/evaluating
      - file: docs/agent
      - file: docs/rules
      - file: docs/compiling
  - caption: Samplers and studies
    entries:
      - file: docs/choosing-a-sampler
      - file: docs/comparing
      - file: docs/writing-a-sampler
      - file: docs/studies
  - caption: The method
    entries:
      - file: docs/model
      - file: docs/paper
      - file: docs/frames
  - caption: Results
    entries:
      - file: docs/results/paper
      - file: docs/results/trust
      - file: docs/results/rules
      - file: docs/results/people
      - file: docs/results/reactions
      - file: docs/results/tasks
      - file: docs/results/intervals
      - file: docs/results/wrong-models
      - file: docs/results/evaluation
      - file: docs/results/agent
      - file: docs/results/samplers
      - file: docs/results/performance
  - caption: The package
    entries:
      - file: docs/api
        entries:
          - file: docs/reference/logs
          - file: docs/reference/fitting
          - file: docs/reference/deciding
          - file: docs/reference/samplers
          - file: docs/reference/judging
          - file: docs/reference/studies
          - file: docs/reference/errors
      - file: CHANGELOG
      - file: CONTRIBUTING
      - file: docs/architecture
