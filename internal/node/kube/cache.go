package kube

import (
	"context"
	"errors"
	"maps"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"
)

const uidIndex = "uid"

// Cache holds this node's pods, and the labels of all namespaces.
type Cache struct {
	pods, namespaces cache.SharedIndexInformer
}

// NewCache returns a cache that calls changed with the UID of each pod that changes, or whose
// namespace's labels do. The kind is add, update or delete.
func (c *Client) NewCache(changed func(uid, kind string)) (*Cache, error) {
	k := &Cache{
		pods: cache.NewSharedIndexInformer(cache.NewListWatchFromClient(c.rest, "pods", "", c.onThisNode()), &Pod{}, 0, cache.Indexers{
			cache.NamespaceIndex: cache.MetaNamespaceIndexFunc,
			uidIndex:             func(pod any) ([]string, error) { return []string{uidOf(pod)}, nil },
		}),
		namespaces: cache.NewSharedIndexInformer(cache.NewListWatchFromClient(c.rest, "namespaces", "", fields.Everything()), &Namespace{}, 0, nil),
	}
	_, podErr := k.pods.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(pod any) { changed(uidOf(pod), "add") },
		UpdateFunc: func(old, pod any) {
			// After a gap in the watch, a pod that was replaced under the same name looks like an update.
			if uidOf(old) != uidOf(pod) {
				changed(uidOf(old), "delete")
			}
			changed(uidOf(pod), "update")
		},
		DeleteFunc: func(pod any) { changed(uidOf(pod), "delete") },
	})
	relabelled := func(namespace any) {
		pods, _ := k.pods.GetIndexer().ByIndex(cache.NamespaceIndex, namespace.(*Namespace).Name)
		for _, pod := range pods {
			changed(uidOf(pod), "update")
		}
	}
	_, namespaceErr := k.namespaces.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: relabelled,
		UpdateFunc: func(old, namespace any) {
			if !maps.Equal(old.(*Namespace).Labels, namespace.(*Namespace).Labels) {
				relabelled(namespace)
			}
		},
	})
	return k, errors.Join(podErr, namespaceErr, k.pods.SetTransform(trim), k.namespaces.SetTransform(trim))
}

func trim(object any) (any, error) {
	switch o := object.(type) {
	case *Pod:
		o.trim()
	case *Namespace:
		o.ObjectMeta = metav1.ObjectMeta{Name: o.Name, ResourceVersion: o.ResourceVersion, Labels: o.Labels}
	}
	return object, nil
}

func uidOf(object any) string {
	if last, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = last.Obj
	}
	if pod, ok := object.(*Pod); ok {
		return string(pod.UID)
	}
	return ""
}

// Run keeps the cache current until ctx is done.
func (k *Cache) Run(ctx context.Context) {
	var informers sync.WaitGroup
	informers.Go(func() { k.pods.RunWithContext(ctx) })
	k.namespaces.RunWithContext(ctx)
	informers.Wait()
}

// WaitForSync reports whether the cache was filled before ctx was done.
func (k *Cache) WaitForSync(ctx context.Context) bool {
	return cache.WaitFor(ctx, "", k.pods.HasSyncedChecker(), k.namespaces.HasSyncedChecker())
}

// Pod returns the pod with this UID, or nil.
func (k *Cache) Pod(uid string) *Pod {
	if pods, _ := k.pods.GetIndexer().ByIndex(uidIndex, uid); len(pods) > 0 {
		return pods[0].(*Pod)
	}
	return nil
}

// PodNamed returns the pod with this name, or nil.
func (k *Cache) PodNamed(namespace, name string) *Pod {
	object, _, _ := k.pods.GetStore().GetByKey(namespace + "/" + name)
	pod, _ := object.(*Pod)
	return pod
}

// Pods returns all of the node's pods.
func (k *Cache) Pods() (pods []*Pod) {
	for _, pod := range k.pods.GetStore().List() {
		pods = append(pods, pod.(*Pod))
	}
	return pods
}

// Namespace returns the namespace with this name, or nil.
func (k *Cache) Namespace(name string) *Namespace {
	object, _, _ := k.namespaces.GetStore().GetByKey(name)
	namespace, _ := object.(*Namespace)
	return namespace
}
