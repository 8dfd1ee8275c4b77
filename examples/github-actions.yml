# Export and verify a model as a required check on pull requests. Copy this file to .github/workflows/, and set the
# repository variable GENREC_DEPLOY to your copy of this package: the path of a wheel, or a git+https URL.
name: model
on: pull_request
permissions:
  contents: read
jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true # student/ and clicks.csv
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$PACKAGE"
        env:
          PACKAGE: ${{ vars.GENREC_DEPLOY }}
      - run: genrec-deploy export student --target onnx -o candidate
      - run: genrec-deploy verify candidate --data clicks.csv --min-speedup 2 --report report
      - if: always() && hashFiles('report/report.md') != ''
        run: cat report/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: report
