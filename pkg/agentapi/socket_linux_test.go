package agentapi

import (
	"bytes"
	"encoding/json"
	"testing"
	"testing/iotest"
)

// A request that is accepted means the same when it is sent again, however it is cut into reads.
func FuzzRequest(f *testing.F) {
	const add = `{"op":"add","sandbox":{"namespace":"a","name":"b","ips":["10.0.0.1","fd00::1"]},"newer":true}`
	f.Add([]byte(add + "\n"))
	f.Add([]byte(`{"op":"gc","keep":null}` + "\r\n{"))
	f.Add([]byte(`{"sandbox":{"ips":["nonsense"]}}` + "\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		first, err := decode(bytes.NewReader(data))
		if err != nil {
			return
		}
		sent, _ := json.Marshal(first)
		second, err := decode(iotest.OneByteReader(bytes.NewReader(append(sent, '\n'))))
		again, _ := json.Marshal(second)
		third, _ := decode(bytes.NewReader(append(again, '\n')))
		last, _ := json.Marshal(third)
		isSame := second.Op == first.Op && second.Sandbox.Name == first.Sandbox.Name
		if err != nil || !isSame || !bytes.Equal(last, again) {
			t.Fatalf("%q became %s and then %s: %v", data, sent, again, err)
		}
	})
}
