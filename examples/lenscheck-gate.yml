# Copy to .github/workflows/ in a TransformerLens repository, and set the repository variable
# LENSCHECK_SOURCE to what pip should install: a git URL of lenscheck, such as git+https://HOST/PATH.git@TAG.
name: lenscheck

on:
  pull_request:
    paths: ["transformer_lens/**"]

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
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          SOURCE: ${{ vars.LENSCHECK_SOURCE }}
        run: pip install . "lenscheck[vision] @ ${SOURCE:?set the LENSCHECK_SOURCE variable}"
      - name: Gate
        run: lenscheck gate --out "$RUNNER_TEMP/lenscheck" --html "$RUNNER_TEMP/lenscheck/report.html"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: lenscheck
          path: ${{ runner.temp }}/lenscheck
          if-no-files-found: ignore
