package record

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
)

// version1 has every field that the first format has. Later releases must go on reading all of it.
const version1 = `{"version":1,"boot":"BOOT","namespace":"shop","name":"cart","uid":"u","containerID":"c",` +
	`"network":"pods","path":"/var/run/netns/x","ips":["10.0.0.2","fd00::2"],"ns":{"dev":4,"ino":4026532000},` +
	`"sidecar":{"uid":1337,"gid":1338,"tproxy":true,"dns":true,"dualStack":true,"dropInvalid":true,` +
	`"allInbound":true,"inboundPorts":["80"],"excludeInboundPorts":["8000-8100"],` +
	`"outboundPorts":["443"],"excludeOutboundPorts":["15020"],` +
	`"outboundRanges":["0.0.0.0/0"],"excludeOutboundRanges":["fd00::/8"],` +
	`"excludeInterfaces":["net1"],"virtualInterfaces":["virbr0"],"kubevirt":true},"ambient":true,"guessed":true}`

func load(t *testing.T, text string) (Store, *Record, error) {
	store := Store{t.TempDir()}
	if err := os.WriteFile(store.path("u"), []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	r, err := store.Load("u")
	return store, r, err
}

func TestVersion1OpensWhole(t *testing.T) {
	text := strings.Replace(version1, "BOOT", mustBoot(t), 1)
	store, r, err := load(t, text)
	if err != nil || r == nil {
		t.Fatalf("got %v, %v", r, err)
	}
	err = store.Save("u", *r)
	if saved, _ := os.ReadFile(store.path("u")); err != nil || string(saved) != text {
		t.Errorf("it was saved again as %s: %v", saved, err)
	}
}

func TestRecordsOfAnotherBootOrANewerFormatAreNotUsed(t *testing.T) {
	if _, r, err := load(t, version1); r != nil || err != nil {
		t.Errorf("another boot's record gives %v, %v", r, err)
	}
	if _, r, err := load(t, `{"version":2}`); r != nil || err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("a newer record gives %v, %v", r, err)
	}
}

func TestOnlyARecordThatWasReadIsRemoved(t *testing.T) {
	store := In(t.TempDir())
	// Reading a directory fails, as reading anything does without a descriptor.
	if err := errors.Join(os.MkdirAll(store.path("unreadable"), 0o700), os.WriteFile(store.path("broken"), nil, 0o600),
		store.Save("kept", Record{Ambient: true}), store.Save("dropped", Record{})); err != nil {
		t.Fatal(err)
	}
	for _, uid := range store.UIDs() {
		store.RemoveUnless(uid, (*Record).Enrolled)
	}
	if left := store.UIDs(); !slices.Equal(left, []string{"kept", "unreadable"}) {
		t.Errorf("the records left are %q", left)
	}
}

func mustBoot(t *testing.T) string {
	id, err := boot()
	if err != nil {
		t.Fatal(err)
	}
	return id
}
