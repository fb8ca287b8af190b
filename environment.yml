# From this folder: micromamba create -f environment.yml && micromamba activate capkit
name: capkit
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pip
  # jupyterlab, pandas, numpy, scipy, matplotlib, deepdiff and papermill come with capkit, at the pinned versions.
  - pip:
      - --constraint constraints.txt
      - --editable .
