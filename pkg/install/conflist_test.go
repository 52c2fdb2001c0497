package install

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
)

const testEntry = `{"type":"istio-cni","name":"istio-cni"}`

// checkEdit holds for any list that a runtime accepts: our entry ends up there once and not first, the
// other plugins stay, and taking it out again gives the same bytes.
func checkEdit(t *testing.T, data []byte) {
	before, err := libcni.NetworkConfFromBytes(data)
	if err != nil {
		return
	}
	isOurs := func(p *libcni.PluginConfig) bool { return p.Network.Type == "istio-cni" }
	samePlugin := func(a, b *libcni.PluginConfig) bool { return bytes.Equal(a.Bytes, b.Bytes) }
	theirs := slices.DeleteFunc(slices.Clone(before.Plugins), isOurs)
	list, err := parseConflist(data)
	if err != nil || !bytes.Equal(list.bytes(), data) {
		t.Fatalf("%q was read as %q: %v", data, list.bytes(), err)
	}
	list, err = list.withOurs([]byte(testEntry))
	if (err != nil) != (len(theirs) == 0) {
		t.Fatalf("%q has %d other plugins, and the edit says %v", data, len(theirs), err)
	}
	if err != nil {
		return
	}
	edited := list.bytes()
	after, err := libcni.NetworkConfFromBytes(edited)
	if err != nil {
		t.Fatalf("%q became %q: %v", data, edited, err)
	}
	at := slices.IndexFunc(after.Plugins, isOurs)
	if at < 1 || !sameJSON(after.Plugins[at].Bytes, []byte(testEntry)) ||
		!slices.EqualFunc(theirs, slices.Delete(after.Plugins, at, at+1), samePlugin) {
		t.Fatalf("%q became %q", data, edited)
	}
	list, _ = parseConflist(edited)
	again, _ := list.withOurs([]byte(testEntry))
	if !bytes.Equal(again.bytes(), edited) {
		t.Fatalf("a second edit of %q gives %q", edited, again.bytes())
	}
	restored := list.withoutOurs().bytes()
	if len(theirs) == len(before.Plugins) && !bytes.Equal(restored, data) {
		t.Fatalf("%q was restored as %q", data, restored)
	}
}

func FuzzConflistEdit(f *testing.F) {
	for _, plugins := range []string{
		``,
		`{"type":"a"}`,
		`{"type":"istio-cni"}`,
		`{"type":"a"} ,` + testEntry + `, {"type":"b"}`,
		`{"type":"istio-cni"} , {"type":"a"},{"TYPE":"istio-cni"},{"type":"b"}`,
		`{"type":"a","plugins":[{"type":"istio-cni"}],"s":"],\"","n":9007199254740993}`,
	} {
		f.Add([]byte(`{"name":"n","cniVersion":"1.0.0","plugins":[` + plugins + `]}`))
		f.Add([]byte("\r\n{\"plugins\":[],\t\"plug\\u0069ns\" :\r\n[ " + plugins +
			"\r\n], \"name\":\"n\", \"é\":\"日本\xff\"}\n\n"))
	}
	f.Fuzz(checkEdit)
}

func TestAnyLayoutIsRestoredExactly(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		// Each ~ stands for any space.
		tuning := strings.Repeat(`{~"type"~:~"tuning"~,~"n"~:~1e3~}~,~`, random.IntN(3))
		members := []string{
			`"name"~:~"pods"`,
			`"cniVersion"~:~"1.0.0"`,
			`"note"~:~"naïve [plugins], \"日本\""`,
			`"x"~:~{~"plugins"~:~[~]~}`,
			`"plugins"~:~[~` + tuning + `{~"type"~:~"bridge"~}~]`,
		}
		random.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
		var data []byte
		for token := range strings.SplitSeq("~{~"+strings.Join(members, "~,~")+"~}~", "~") {
			data = append(append(data, token...), []string{"", "", " ", "\n  ", "\r\n", "\t", "\r\n\t\t"}[random.IntN(7)]...)
		}
		if !json.Valid(data) {
			t.Fatalf("the test made %q", data)
		}
		checkEdit(t, data)
	}
}
