package fleet

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"istio-cni/pkg/agentapi"
)

// The API groups that we read.
const (
	coreGroup      = "/api/v1"
	appsGroup      = "/apis/apps/v1"
	discoveryGroup = "/apis/discovery.k8s.io/v1"
	admissionGroup = "/apis/admissionregistration.k8s.io/v1"
)

const (
	// pageSize bounds how many whole objects are in memory at once.
	pageSize = "500"
	// requestTimeout holds unless --request-timeout is given.
	requestTimeout = time.Minute
	// onlyMetadata asks for a list without each object's spec and status.
	onlyMetadata = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
)

// apiServer reads objects into the small types of package cluster.
type apiServer struct {
	config   *rest.Config
	client   *rest.RESTClient
	sessions tls.ClientSessionCache
}

func newAPIServer(config *rest.Config) (*apiServer, error) {
	config = rest.CopyConfig(config)
	config.NegotiatedSerializer = scheme.Codecs.WithoutConversion()
	config.UserAgent = "kubectl-istio_cni/" + agentapi.Version
	config.Timeout = cmp.Or(config.Timeout, requestTimeout)
	config.WarningHandler = rest.NoWarnings{}
	// The number of requests in flight is bounded instead, and a server's 429 is obeyed.
	config.QPS = -1
	client, err := rest.UnversionedRESTClientFor(config)
	return &apiServer{config, client, tls.NewLRUClientSessionCache(1)}, err
}

// A query names some objects. All but group and resource may be empty.
type query struct {
	group, resource string
	namespace       string
	labels, fields  string
	accept          string
}

func (a *apiServer) request(q query) *rest.Request {
	request := a.client.Get().AbsPath(q.group).NamespaceIfScoped(q.namespace, q.namespace != "").Resource(q.resource)
	if q.labels != "" {
		request.Param("labelSelector", q.labels)
	}
	if q.fields != "" {
		request.Param("fieldSelector", q.fields)
	}
	return request.SetHeader("Accept", cmp.Or(q.accept, "application/json"))
}

func decode[T any](ctx context.Context, request *rest.Request) (*T, error) {
	result := request.Do(ctx)
	if err := result.Error(); err != nil {
		return nil, withRemedy(err)
	}
	// The error is the one above.
	data, _ := result.Raw()
	value := new(T)
	if err := json.Unmarshal(data, value); err != nil {
		return nil, fmt.Errorf("reading %s: %w", request.URL().Path, err)
	}
	return value, nil
}

func withRemedy(err error) error {
	if apierrors.IsForbidden(err) || errors.Is(err, errForbidden) {
		return fmt.Errorf("%w. The chart's ClusterRole and Role istio-cni-viewer allow all that is needed", err)
	}
	return err
}

func get[T any](ctx context.Context, a *apiServer, q query, name string) (*T, error) {
	return decode[T](ctx, a.request(q).Name(name))
}

// list returns the objects for which keep is true, or all if that is nil.
func list[T any](ctx context.Context, a *apiServer, q query, keep func(*T) bool) (kept []*T, err error) {
	err = each(ctx, a, q, func(item *T) {
		if keep == nil || keep(item) {
			kept = append(kept, item)
		}
	})
	if err != nil {
		return nil, err
	}
	return kept, nil
}

// each visits the objects, a page at a time.
func each[T any](ctx context.Context, a *apiServer, q query, visit func(*T)) error {
	type page struct {
		Metadata struct{ Continue string }
		Items    []*T
	}
	next := ""
	for {
		got, err := decode[page](ctx, a.request(q).Param("limit", pageSize).Param("continue", next))
		if err != nil {
			return err
		}
		for _, item := range got.Items {
			if item != nil {
				visit(item)
			}
		}
		next = got.Metadata.Continue
		if next == "" {
			return nil
		}
	}
}

// version returns the API server's, such as v1.34.1.
func (a *apiServer) version(ctx context.Context) (string, error) {
	info, err := decode[struct{ GitVersion string }](ctx, a.client.Get().AbsPath("/version"))
	if err != nil {
		return "", err
	}
	return info.GitVersion, nil
}
