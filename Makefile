VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
# The chart and krew need a semantic version, which a bare commit id is not.
CHART_VERSION ?= $(shell echo '$(VERSION)' | sed -E 's/^v//; /^[0-9]+\.[0-9]+\.[0-9]+/!s/^/0.0.0-g/')
# HUB is the registry that the image and the packaged chart name. Without it the image is localhost/install-cni.
HUB ?=
# RELEASE_URL is where you will publish dist/. The krew manifest points there.
RELEASE_URL ?=
# The kubectl plugin is built for each platform, and the node's programs and the image for those of Linux.
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64
export PINS ?= tools/debian.pins
PREFIX ?= /usr/local
# VULNDB names a copy of Go's vulnerability database.
VULNDB ?=
STEPS ?= 5000
SEED ?=
# RUN picks tests by name, as go test -run does.
RUN ?=
# PREBUILT=1 has make e2e test the release that is in dist/, and build none.
PREBUILT ?=

# Every go command gets the same flags, so that a package is compiled once. Without the tag, NRI's
# library brings a WebAssembly runtime along.
export GOFLAGS := $(shell go env GOFLAGS) -trimpath -buildvcs=false -tags=nri_no_wasm
export CGO_ENABLED := 0
export PATH := $(CURDIR)/.tools/bin:$(CURDIR)/.tools/kubernetes/bin:$(PATH):/usr/sbin:/sbin
# Under -trimpath, two checkouts have the same cache keys, and golangci-lint would report the files of the other one.
export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache

HOST := $(shell go env GOHOSTOS)/$(shell go env GOHOSTARCH)
BUILD := go build -ldflags '-s -w -X istio-cni/pkg/agentapi.Version=$(VERSION)'
# make lint runs vet.
TEST := go test -vet=off -count=1 -run '$(RUN)'
# To compile kubectl's libraries a second time, for the race detector, would cost CI minutes.
NOT_UNDER_RACE := -e /cli/fleet -e /cmd/kubectl
NODE_PROGRAMS := ./cmd/install-cni ./cmd/istio-cni
CLIENT := ./cmd/kubectl-istio_cni
HOST_PROGRAMS := $(if $(filter linux/%,$(HOST)),$(NODE_PROGRAMS)) $(CLIENT)
NODE_BUILDS = $(addprefix node/,$(filter linux/%,$(PLATFORMS)))
SHARE = $(DESTDIR)$(PREFIX)/share/istio-cni
# A release bears its commit's time, so that it comes out the same on any day.
SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || echo 0)
RELEASE = .tools/bin/release -version '$(VERSION)' -semver '$(CHART_VERSION)' -hub '$(HUB)' -url '$(RELEASE_URL)' \
	-commit '$(shell git rev-parse HEAD 2>/dev/null)' -time '$(SOURCE_DATE_EPOCH)' -platforms '$(PLATFORMS)' \
	-pins '$(PINS)' $(if $(filter 1 true yes,$(PUSH)),-push)

.PHONY: help build install demo unit test e2e soak fuzz bench lint audit image dist pins generate clean race

help: ## List these commands
	@awk -F':.*## ' '/^[a-z0-9]+:.*## /{printf "  make %-9s %s\n", $$1, $$2}' Makefile

build: ## Build istio-cni, install-cni and kubectl-istio_cni in bin/; off Linux, the last alone
	$(BUILD) -o bin/ $(HOST_PROGRAMS)

install: ## Install the programs, the chart, the dashboard and the docs under PREFIX
	mkdir -p '$(DESTDIR)$(PREFIX)/bin'
	$(BUILD) -o '$(DESTDIR)$(PREFIX)/bin/' $(HOST_PROGRAMS)
	ln -sf kubectl-istio_cni '$(DESTDIR)$(PREFIX)/bin/kubectl_complete-istio_cni'
	rm -rf '$(SHARE)/deploy' '$(SHARE)/docs'
	mkdir -p '$(SHARE)'
	cp -R README.md CHANGELOG.md SECURITY.md deploy docs '$(SHARE)'
	sed -e 's/^version:.*/version: $(CHART_VERSION)/' -e 's/^appVersion:.*/appVersion: "$(VERSION)"/' \
		-e 's|^  istio-cni/hub:.*|  istio-cni/hub: "$(HUB)"|' \
		deploy/charts/istio-cni/Chart.yaml >'$(SHARE)/deploy/charts/istio-cni/Chart.yaml'

demo: build ## Capture four pods on a private node (root)
	@tools/setup node
	@go run ./test/demo

unit: ## Run the unit tests, which need no root
	$(TEST) ./cmd/... ./pkg/...

test: build race ## Run all tests but those of e2e, with most unit tests under the race detector (root)
	@tools/setup node chart monitoring released
	CGO_ENABLED=1 $(TEST) -race $$(go list ./cmd/... ./pkg/... | grep -v $(NOT_UNDER_RACE))
	$(TEST) $$(go list ./cmd/... ./pkg/... | grep $(NOT_UNDER_RACE))
	$(TEST) $$(go list ./test/... | grep -v -e /test/integration -e /test/e2e)
	$(TEST) -timeout 20m -parallel 6 ./test/integration
	cd tools/release && $(TEST) ./...

e2e: build ## Install the chart on two real nodes and run real pods (root, Linux 6.9)
	@$(if $(PREBUILT),,$(MAKE) --no-print-directory dist PLATFORMS=$(HOST) HUB=registry.example/mesh PUSH=)
	@tools/setup node chart kubelet
	go build -o bin/standin ./test/standin
	$(TEST) -timeout 15m -v ./test/e2e

soak: build race ## Run the chaos test for STEPS steps, from SEED or a new seed (root)
	@tools/setup node
	$(TEST) -timeout 0 -v -run TestChaos ./test/integration -steps $(STEPS) -seed $(or $(SEED),$(shell date +%s))

fuzz: ## Fuzz each parser for 20 seconds
	@git grep -o '^func Fuzz[A-Za-z]*' -- '*_test.go' | while IFS=: read -r file line; do \
		go test -run '^$$' -fuzz "^$${line#func }$$" -fuzztime 20s "./$$(dirname $$file)" || exit; done

bench: build ## Time the plugin and the agent; GROWTH=1 adds a very large node (root)
	@tools/setup node bench
	@go run ./test/bench $(if $(GROWTH),-growth)

lint: ## Run go vet and golangci-lint on all code, tests included
	@tools/setup lint
	go vet ./...
	golangci-lint run ./...
	cd tools/release && go vet ./... && golangci-lint run --config ../../.golangci.yml ./...

audit: ## Run govulncheck, which needs to reach Go's vulnerability database
	@tools/setup audit
	govulncheck -tags nri_no_wasm $(if $(VULNDB),-db '$(VULNDB)') ./cmd/...

image: $(NODE_BUILDS) ## Write dist/install-cni.tar; PUSH=1 also pushes it to HUB
	@tools/setup release
	$(RELEASE) image

dist: $(NODE_BUILDS) $(addprefix client/,$(PLATFORMS)) ## Write the whole release to dist/
	@tools/setup release
	$(RELEASE) dist

pins: ## Pin the image to Debian's newest packages
	tools/pin-debian >'$(PINS).new' && mv '$(PINS).new' '$(PINS)' || { rm -f '$(PINS).new'; exit 1; }

generate: ## Regenerate the ztunnel messages (needs protoc)
	go build -o .tools/bin/ google.golang.org/protobuf/cmd/protoc-gen-go
	protoc --go_out=. --go_opt=paths=source_relative pkg/nodeagent/zds/zdspb/zds.proto

clean: ## Remove what the build made
	rm -rf bin dist .tools

# The chaos test runs this agent. The unit tests' run under the race detector reuses what is compiled here.
race:
	@tools/setup race
	CGO_ENABLED=1 go build -race -o bin/race/ ./cmd/install-cni

# node/linux/arm64 and client/linux/arm64 build in bin/linux-arm64, for the oldest processors of the kind.
CROSS_BUILD = GOOS=$(*D) GOARCH=$(*F) GOAMD64=v1 GOARM64=v8.0 $(BUILD) -o bin/$(*D)-$(*F)/

node/%:
	$(CROSS_BUILD) $(NODE_PROGRAMS)

client/%:
	$(CROSS_BUILD) $(CLIENT)
