version: "2"
run:
  build-tags: [nri_no_wasm]
linters:
  enable: [bodyclose, errorlint, gocritic, lll, misspell, nolintlint, unconvert, unparam, usestdlibvars, wastedassign]
  settings:
    lll:
      line-length: 120
    staticcheck:
      dot-import-whitelist: [istio-cni/test/internal/fixture]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
