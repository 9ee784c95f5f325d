# Each target installs what it lacks with apt, and uses sudo only for that and for what needs root.

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
TOOLS := $(CURDIR)/target/test-tools
export PATH := $(TOOLS)/go/bin:$(TOOLS)/kubernetes/bin:$(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin
# The tests read their programs from these places.
export CARGO_TARGET_DIR := $(CURDIR)/target

BENCHMARKS := bench-host bench-events bench-throughput bench-crowd bench-history bench-stacks bench-large bench-export bench-page
.PHONY: run build dist image check test test-tools test-versions test-kernels test-arm64 test-busy test-soak test-pyroscope lint test-install bench $(BENCHMARKS)
OWN = $(shell dpkg --print-architecture)
STATIC := $(CARGO_TARGET_DIR)/x86_64-unknown-linux-musl/release

# Pass flags as in: make run ARGS='--pyroscope-url http://127.0.0.1:4040'
run: build
	$(if $(SUDO),$(SUDO) -E) target/release/sojourn run $(ARGS)

build:
	scripts/install-packages build
	cargo build --release --locked

# The static binary and the Debian package, in target/dist. With ARCHITECTURES=arm64, those for arm64 too.
dist:
	scripts/install-packages build dist $(if $(filter-out $(OWN),$(ARCHITECTURES)),cross)
	scripts/dist $(ARCHITECTURES)

# The container image, as target/dist/image.tar. On arm64 it is for that alone.
image: ARCHITECTURES ?= $(sort $(OWN) arm64)
image: dist
	scripts/install-packages image
	scripts/image Dockerfile target/dist "localhost/sojourn:$$(target/dist/sojourn-* --version | cut -d' ' -f2)" \
	  target/dist/image.tar $(ARCHITECTURES)

test-tools:
	scripts/install-packages build test browser
	scripts/prepare-test-tools $(TOOLS)

# The linters, and the tests that need neither root nor a guest.
check: lint
	TEST_WITHOUT_ROOT=1 cargo test --workspace --locked -- --test-threads 4 --skip guest:: --skip service::

# Pass a filter as in: make test ARGS='waits::'
test: test-tools
	scripts/install-packages dist image
	scripts/test $(ARGS)

# The runtimes' tests on every release of each.
test-versions: export TEST_RELEASE = -
test-versions: test-tools
	scripts/test runtimes::

# The guests' tests on Debian 12's two kernels, and the fallback on Debian 11's.
test-kernels: test-tools dist
	scripts/unpack-kernel $(TOOLS)/linux-6.12 linux-image-6.12-cloud-amd64
	for folder in $(TOOLS) $(TOOLS)/linux-6.12; do \
	  TEST_KERNEL=$$folder/vmlinuz TEST_GUEST_PROGRAM=$$(echo $(CURDIR)/target/dist/sojourn-*) scripts/test --include-ignored guest || exit; \
	done
	[ -e $(TOOLS)/linux-5.10/boot ] || scripts/unpack-debian bullseye amd64 $(TOOLS)/linux-5.10 linux-image-cloud-amd64+
	TEST_KERNEL=$$(echo $(TOOLS)/linux-5.10/boot/vmlinuz-*) TEST_GUEST_PROGRAM=$(STATIC)/sojourn scripts/test --ignored old_kernel::

# The build for arm64, in a guest.
test-arm64: test-tools image
	scripts/install-packages arm64
	scripts/prepare-arm64 $(TOOLS)/arm64
	rustup target add aarch64-unknown-linux-gnu
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	  CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='qemu-aarch64 -L /usr/aarch64-linux-gnu' \
	  cargo test --locked --target aarch64-unknown-linux-gnu -p sojourn-machine -p sojourn-context --lib
	scripts/test --ignored arm64:: --test-threads 2

# A minute beside each storm, ten beside both, and the shop without one.
test-busy: test-tools dist
	TEST_GUEST_PROGRAM=$(STATIC)/sojourn scripts/test --ignored busy::redis busy::calls busy::ten_minutes findings::shop:: --nocapture

# An hour of the static binary under churn, and thousands of short-lived containers and processes.
test-soak: test-tools dist
	TEST_PROGRAM=$(STATIC)/sojourn scripts/test --ignored soak:: bounds:: corpus::harmless:: --nocapture

# Against a Pyroscope of yours, as in: make test-pyroscope URL=http://127.0.0.1:4040
test-pyroscope:
	TEST_PYROSCOPE=$(URL) $(MAKE) test ARGS='--ignored a_real_pyroscope'

lint: test-tools
	scripts/install-packages lint
	scripts/lint

# Installs the last commit and the package as a user would, and profiles with each.
test-install: dist
	scripts/test-install

bench: $(BENCHMARKS)

AS_ROOT := $(if $(SUDO),$(SUDO) -E env "PATH=$(PATH)" "HOME=$(HOME)")

# Pass another build and the peers as in: make bench BASELINE=/usr/bin/sojourn OTEL=/opt/ebpf-profiler LIGHTSWITCH=/opt/lightswitch
bench-host: dist test-tools
	scripts/install-packages bench
	cargo build --release --locked --target x86_64-unknown-linux-musl --example replay
	$(AS_ROOT) bench/host $(STATIC)/sojourn --replay $(STATIC)/examples/replay \
	  $(BASELINE:%=--baseline %) $(OTEL:%=--otel %) $(LIGHTSWITCH:%=--lightswitch %) $(ARGS)

bench-history: dist
	cargo build --release --locked --target x86_64-unknown-linux-musl --example day
	$(AS_ROOT) bench/history $(STATIC)/sojourn $(STATIC)/examples/day $(ARGS)

# Pass their own arguments as in: make bench-events ARGS='--rounds 9'
bench-events bench-throughput bench-crowd: bench-%: dist
	scripts/install-packages bench
	$(AS_ROOT) bench/$* $(STATIC)/sojourn $(ARGS)

bench-export: test-tools

bench-stacks bench-large bench-export: bench-%: build
	scripts/install-packages bench
	$(AS_ROOT) bench/$* target/release/sojourn target/bench $(ARGS)

bench-page: build
	scripts/install-packages browser
	bench/page target/release/sojourn target/bench $(ARGS)
