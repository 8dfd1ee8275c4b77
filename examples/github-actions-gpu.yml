# Export and verify a ranker's TensorRT engine on a GPU runner. NOT RUN: this workflow has never run on a runner.
#
# Copy this file to .github/workflows/, and set the repository variable GENREC_DEPLOY to your copy of this package: the
# path of a wheel, or a git+https URL. The runner needs the GPU model that you serve on, and a driver for CUDA 13.
# It is not triggered by pull requests, because those from forks would run their code on your own runner.
name: gpu-model
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
concurrency: gpu-model # a second job on the GPU would distort the timings
jobs:
  verify:
    runs-on: [self-hosted, linux, gpu]
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true # ranker/, impressions.toml and its data files
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$PACKAGE" cuda-bindings 'tensorrt>=11.2'
        env:
          PACKAGE: ${{ vars.GENREC_DEPLOY }}
      - run: genrec-deploy doctor
      - run: genrec-deploy export ranker --target tensorrt --precision fp16 -o candidate
      - run: genrec-deploy verify candidate --data impressions.toml --min-speedup 2 --report report
      - if: always() && hashFiles('report/report.md') != ''
        run: cat report/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: report
