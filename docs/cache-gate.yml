# Copy to .github/workflows/, and put your own paths and your own command in the places marked EDIT.
name: Cache gate

on:
  pull_request:
    paths: # EDIT: regressions come in through infrastructure as often as through prompts.
      - "prompts/**" # prompt templates
      - "retrieval/**" # retrieval packaging
      - "tools/**" # tool schemas
      - "config/routes*" # model route configuration
      - "config/fallback*" # fallback policy
      - "adapters/streaming/**" # streaming adapters
      - "middleware/retry/**" # retry middleware
      - "billing/pricing/**" # pricing source readers
      - "billing/ledger/**" # ledger writers
      - "billing/tokens/**" # token accounting
      - "contracts/**" # the contracts and baselines themselves
  push:
    branches: ["release/**"]

permissions:
  contents: read

jobs:
  gate:
    # A pull request from a fork gets no key, and so cannot make the calls.
    if: github.event_name == 'push' || !github.event.pull_request.head.repo.fork
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: read
      pull-requests: write
    env:
      MODE: ${{ github.event_name == 'push' && 'enforce' || 'review' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install the application and capkit
        run: pip install -r requirements.txt # EDIT: pin capkit there, as a wheel or a git URL
      - name: Run the workflow and log its calls
        # EDIT the URL and the command. Its Anthropic and OpenAI SDKs are pointed at the recorder.
        run: capkit record --upstream https://gateway.example.com/v1 -o calls.jsonl -- python -m app.cache_fixture
        env:
          GATEWAY_KEY: ${{ secrets.GATEWAY_KEY }}
      - name: Check the contract
        run: >-
          capkit check contracts/support.json calls.jsonl --baseline contracts/support.baseline.json
          --mode "$MODE" --run-id "ci_$GITHUB_RUN_ID" --out evidence
      - name: Show the result
        if: ${{ !cancelled() && hashFiles('evidence/comment.md') != '' }}
        run: cat evidence/comment.md >> "$GITHUB_STEP_SUMMARY"
      - name: Comment on the pull request
        if: ${{ !cancelled() && github.event_name == 'pull_request' && hashFiles('evidence/comment.md') != '' }}
        run: | # Every workflow comments under one account, so this job finds its own comment by a marker.
          export MARKER="<!-- capkit: $GITHUB_WORKFLOW, $GITHUB_JOB -->"
          { echo "$MARKER"; cat evidence/comment.md; } > comment.md
          issues="repos/$GITHUB_REPOSITORY/issues"
          own='.[] | select(.user.type == "Bot" and (.body | startswith(env.MARKER))) | .id'
          id=$(gh api "$issues/$NUMBER/comments" --paginate --jq "$own" | tail -n 1)
          if [ -n "$id" ]; then
            gh api --silent --method PATCH "$issues/comments/$id" --field body=@comment.md
          else
            gh api --silent "$issues/$NUMBER/comments" --field body=@comment.md
          fi
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
      - name: Keep the evidence # never calls.jsonl, which holds the prompts
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: cache-evidence
          path: evidence/
