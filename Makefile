VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
# The chart needs a semantic version, which a bare commit id is not.
CHART_VERSION ?= $(shell echo '$(VERSION)' | sed -E 's/^v//; /^[0-9]+\.[0-9]+\.[0-9]+/!s/^/0.0.0-g/')
HUB ?= localhost
STEPS ?= 5000
SEED ?=
# RUN picks tests by name, as go test -run does.
RUN ?=

# Without this tag, NRI's library brings a WebAssembly runtime along.
TAGS := nri_no_wasm
BUILD := go build -trimpath -tags $(TAGS) -ldflags '-s -w -X istio-cni/internal/pure/version.Version=$(VERSION)'
TEST := go test -trimpath -tags $(TAGS) -count=1 -run '$(RUN)'
export CGO_ENABLED := 0
export PATH := $(CURDIR)/.tools/bin:$(CURDIR)/.tools/kubernetes/bin:$(PATH):/usr/sbin:/sbin

.PHONY: help build demo test e2e soak fuzz bench lint image dist generate clean race

help: ## List these commands
	@awk -F':.*## ' '/^[a-z0-9]+:.*## /{printf "  make %-9s %s\n", $$1, $$2}' Makefile

build: ## Build bin/istio-cni and bin/install-cni
	$(BUILD) -o bin/ ./cmd/...

demo: build ## Capture four pods on a private node (root)
	@tools/setup node
	@go run -trimpath ./test/demo

test: build race ## Run the unit and integration tests (root)
	@tools/setup node chart
	$(TEST) -timeout 15m -parallel 6 ./cmd/... ./internal/... ./pkg/... ./test/integration
	cd tools/image && $(TEST) ./...

e2e: image ## Install the chart on a real kubelet and run real pods (root)
	@tools/setup node chart kubelet
	go build -trimpath -o bin/standin ./test/standin
	$(TEST) -timeout 15m -v ./test/e2e

soak: build race ## Run the chaos test for STEPS steps, from SEED or a new seed (root)
	@tools/setup node
	$(TEST) -timeout 0 -v -run TestChaos ./test/integration -steps $(STEPS) -seed $(or $(SEED),$(shell date +%s))

fuzz: ## Fuzz each parser for 20 seconds
	@git grep -o '^func Fuzz[A-Za-z]*' -- '*_test.go' | while IFS=: read -r file line; do \
		go test -tags $(TAGS) -run '^$$' -fuzz "^$${line#func }$$" -fuzztime 20s "./$$(dirname $$file)" || exit; done

bench: build ## Time the plugin and the agent; GROWTH=1 adds a very large node (root)
	@tools/setup node bench
	@go run -trimpath ./test/bench $(if $(GROWTH),-growth)

lint: ## Run go vet and golangci-lint
	@tools/setup lint
	go vet -trimpath -tags $(TAGS) ./...
	golangci-lint run ./...
	cd tools/image && golangci-lint run --config ../../.golangci.yml ./...

image: build ## Write dist/install-cni.tar; with PUSH=1, also push HUB/install-cni:VERSION
	@tools/setup image
	@mkdir -p dist
	.tools/bin/image -name '$(HUB)/install-cni:$(VERSION)' -bin bin -out dist/install-cni.tar $(if $(filter 1 true yes,$(PUSH)),-push)

dist: image ## Write the release's archives, chart and checksums to dist/
	@tools/setup chart
	rm -f dist/*.tgz dist/*.tar.gz
	for arch in amd64 arm64; do \
		GOARCH=$$arch $(BUILD) -o bin/linux-$$arch/ ./cmd/... && \
		tar -czf dist/istio-cni-$(VERSION)-linux-$$arch.tar.gz --owner=0 --group=0 README.md docs -C bin/linux-$$arch istio-cni install-cni || exit; done
	helm package deploy/charts/istio-cni --version '$(CHART_VERSION)' --app-version '$(VERSION)' --destination dist
	cd dist && sha256sum install-cni.tar *.tar.gz *.tgz >SHA256SUMS

generate: ## Regenerate the ztunnel messages (needs protoc)
	go build -o .tools/bin/ google.golang.org/protobuf/cmd/protoc-gen-go
	protoc --go_out=. --go_opt=paths=source_relative internal/node/zdspb/zds.proto

clean: ## Remove what the build made
	rm -rf bin dist .tools

# The chaos test runs this agent.
race:
	@tools/setup race
	CGO_ENABLED=1 go build -trimpath -race -tags $(TAGS) -o bin/race/ ./cmd/install-cni
