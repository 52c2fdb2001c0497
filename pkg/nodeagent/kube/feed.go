package kube

import (
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

const (
	listTimeout = 2 * time.Minute
	// watchSeconds is a year. The server checks a token only when a watch opens, so a watch that is never renewed
	// sees an uninstall delete the agent's pod, however long after the service account that is.
	watchSeconds = 365 * 24 * 60 * 60
	// longestSilence renews a watch that may be stuck. Unless the cluster is idle, each minute brings a bookmark.
	longestSilence = 11 * time.Minute
)

// A feed lists and watches one resource for client-go's reflector. It decodes one object at a time
// and trims it at once, so a list of a large cluster is never in memory whole.
type feed[T object] struct {
	client        rest.Interface
	log           *slog.Logger
	resource      string
	fieldSelector string
	// decode returns the trimmed object, and what it could read of it if there is an error.
	decode func([]byte) (T, error)
	store  *store[T]
}

// run keeps the store current until ctx is done.
func (f *feed[T]) run(ctx context.Context) {
	// client-go's own pauses grow to a minute, in which a labelled pod would stay uncaptured. These grow from
	// 0.5-2 s to 2-8 s. The jitter is wide because every agent lists after an outage.
	backoff := &wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Jitter: 3, Steps: 10, Cap: 2 * time.Second}
	var example T
	source := cache.ToListWatcherWithWatchListSemantics(
		&cache.ListWatch{ListWithContextFunc: f.list, WatchFuncWithContext: f.watch}, f)
	options := cache.ReflectorOptions{Name: f.resource, TypeDescription: f.resource, Backoff: backoff}
	cache.NewReflectorWithOptions(source, example, f.store, options).RunWithContext(ctx)
}

// IsWatchListSemanticsUnSupported makes the reflector list first, which list streams on any server.
func (f *feed[T]) IsWatchListSemanticsUnSupported() bool { return true }

func (f *feed[T]) open(ctx context.Context, options metav1.ListOptions) (io.ReadCloser, error) {
	options.FieldSelector = f.fieldSelector
	return f.client.Get().Resource(f.resource).VersionedParams(&options, metav1.ParameterCodec).Stream(ctx)
}

// object never fails, so that one odd object spoils no other.
func (f *feed[T]) object(data []byte) T {
	o, err := f.decode(data)
	if err != nil {
		f.log.Warn("cannot read all of an object", "resource", f.resource, "name", keyOf(o), "error", err)
	}
	return o
}

func (f *feed[T]) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	if f.store.hasListed() {
		// After a restore of etcd, the server cannot serve a list from the last version that we saw.
		options.ResourceVersion = ""
	}
	if options.Continue == "" {
		f.store.listAsked()
	}
	body, err := f.open(ctx, options)
	if err != nil {
		return nil, err
	}
	defer func() { _ = body.Close() }()
	return f.readList(json.NewDecoder(body))
}

func (f *feed[T]) readList(decoder *json.Decoder) (*internalversion.List, error) {
	var list internalversion.List
	if _, err := decoder.Token(); err != nil {
		return nil, err
	}
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return nil, err
		}
		switch key {
		case "metadata":
			err = decoder.Decode(&list.ListMeta)
		case "items":
			list.Items, err = f.readItems(decoder)
		default:
			err = decoder.Decode(new(json.RawMessage))
		}
		if err != nil {
			return nil, err
		}
	}
	// A list that was cut short must not pass for a whole one.
	_, err := decoder.Token()
	return &list, err
}

func (f *feed[T]) readItems(decoder *json.Decoder) (items []runtime.Object, err error) {
	opening, err := decoder.Token()
	if err != nil || opening == nil {
		return nil, err
	}
	var raw json.RawMessage
	for decoder.More() {
		if err := decoder.Decode(&raw); err != nil {
			return nil, err
		}
		items = append(items, f.object(raw))
	}
	_, err = decoder.Token()
	return items, err
}

// watch resumes only after a watch that we ended for its silence. Otherwise it has the reflector list afresh:
// etcd may have been restored meanwhile, and a watch from a version that is yet to come stays silent.
func (f *feed[T]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if f.store.mustList() {
		return nil, apierrors.NewResourceExpired("the connection was lost")
	}
	ctx, cancel := context.WithCancel(ctx)
	stream := &events[T]{feed: f}
	stream.silence = time.AfterFunc(longestSilence, func() {
		stream.fellSilent.Store(true)
		cancel()
	})
	end := func(lost bool) {
		f.store.watchClosed(lost)
		stream.silence.Stop()
		cancel()
	}
	options.Watch, options.TimeoutSeconds = true, new(int64(watchSeconds))
	body, err := f.open(ctx, options)
	if err != nil {
		// A list would only add to the load of a busy server.
		end(!apierrors.IsTooManyRequests(err))
		return nil, err
	}
	f.store.watchOpened()
	stream.decoder = json.NewDecoder(body)
	stream.stop = func() {
		end(!stream.fellSilent.Load())
		_ = body.Close()
	}
	reporter := apierrors.NewClientErrorReporter(http.StatusInternalServerError, "GET", "ClientWatchDecoding")
	return watch.NewStreamWatcher(stream, reporter), nil
}

// events is the watch.Decoder of one connection.
type events[T object] struct {
	feed    *feed[T]
	decoder *json.Decoder
	stop    func()
	// silence ends the connection, and sets fellSilent, unless an event comes first.
	silence    *time.Timer
	fellSilent atomic.Bool
}

func (e *events[T]) Close() { e.stop() }

func (e *events[T]) Decode() (watch.EventType, runtime.Object, error) {
	var event struct {
		Type   watch.EventType
		Object json.RawMessage
	}
	if err := e.decoder.Decode(&event); err != nil {
		if e.fellSilent.Load() {
			err = io.EOF
		}
		return "", nil, err
	}
	e.silence.Reset(longestSilence)
	if event.Type == watch.Error {
		var status metav1.Status
		return event.Type, &status, json.Unmarshal(event.Object, &status)
	}
	return event.Type, e.feed.object(event.Object), nil
}
