# Copy to .github/workflows/ in a TransformerLens repository, and set the repository variable
# LENSCHECK_SOURCE to what should be installed: a git URL of lenscheck, such as git+https://HOST/PATH.git@TAG.
name: lenscheck

# No `paths` filter: a required check that is skipped that way stays pending for ever.
on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The gate needs the merge base.
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.10"
          activate-environment: true
          enable-cache: true
      - name: Install
        env:
          SOURCE: ${{ vars.LENSCHECK_SOURCE }}
        run: |
          uv sync --frozen
          uv pip install "lenscheck @ ${SOURCE:?set the LENSCHECK_SOURCE variable}"
      - name: Gate
        run: lenscheck gate --out "$RUNNER_TEMP/lenscheck" --html "$RUNNER_TEMP/lenscheck/report.html"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: lenscheck
          path: ${{ runner.temp }}/lenscheck
          if-no-files-found: ignore
