# Copy this to .github/workflows/ in a repository that has nightly.toml, tuned.json, and tunefleet among its requirements.
# The secret TUNEFLEET_STORE is the PostgreSQL URL of the store that the nightly sweep writes.
name: kernels

on: pull_request

permissions:
  contents: read

concurrency:
  group: kernels-${{ github.event.pull_request.number }}
  cancel-in-progress: true  # A cancelled gate keeps its trials.

jobs:
  gate:
    # A fork's code must get neither the store's password nor a machine of yours.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux]  # Add your own label for the device model that the nights run on.
    timeout-minutes: 30
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v4  # This is the pull request merged into its base, which is what would ship.
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - name: Judge the kernels that changed
        env:
          TUNEFLEET_STORE: ${{ secrets.TUNEFLEET_STORE }}
        run: tunefleet sweep nightly.toml --against default --budget 20m >gate.md
      - name: Post the table
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          if [ -s gate.md ]; then
            cat gate.md >>"$GITHUB_STEP_SUMMARY"
            gh pr comment "$NUMBER" --repo "$GITHUB_REPOSITORY" --body-file gate.md --edit-last --create-if-none
          fi

  # It fails once a kernel has been edited and the table has no entry for the new code. It needs no GPU and no store.
  # If your table is exported only by the night after a merge, require this check for releases and not for merges.
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: tunefleet verify tuned.json
