// Command baseline is the floor for a plugin written in Go: it decides nothing, and answers from a file of
// ready-made replies.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"log"
	"os"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
)

// replies holds the answers by container name. Any other container gets an empty one.
type replies struct {
	Create map[string]*api.CreateContainerResponse `json:"CreateContainer"`
	Stop   map[string]*api.StopContainerResponse   `json:"StopContainer"`
}

func (r *replies) CreateContainer(_ context.Context, _ *api.PodSandbox, c *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	reply := r.Create[c.Name]
	return reply.GetAdjust(), reply.GetUpdate(), nil
}

func (r *replies) StopContainer(_ context.Context, _ *api.PodSandbox, c *api.Container) ([]*api.ContainerUpdate, error) {
	return r.Stop[c.Name].GetUpdate(), nil
}

// A plugin that places containers must hear of these, so the baseline does too.

func (*replies) RunPodSandbox(context.Context, *api.PodSandbox) error    { return nil }
func (*replies) StopPodSandbox(context.Context, *api.PodSandbox) error   { return nil }
func (*replies) RemovePodSandbox(context.Context, *api.PodSandbox) error { return nil }

func (*replies) PostCreateContainer(context.Context, *api.PodSandbox, *api.Container) error {
	return nil
}
func (*replies) PostStartContainer(context.Context, *api.PodSandbox, *api.Container) error {
	return nil
}
func (*replies) RemoveContainer(context.Context, *api.PodSandbox, *api.Container) error { return nil }

func main() {
	socket := flag.String("socket", "", "the runtime's NRI socket")
	file := flag.String("replies", "", "JSON file with the replies")
	flag.Parse()
	if *socket == "" {
		log.Fatal("-socket is required")
	}
	data, err := os.ReadFile(*file)
	if err != nil {
		log.Fatal(err)
	}
	var ready replies
	if err := json.Unmarshal(data, &ready); err != nil {
		log.Fatal(err)
	}
	plugin, err := stub.New(&ready, stub.WithPluginName("baseline"), stub.WithPluginIdx("50"), stub.WithSocketPath(*socket))
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(plugin.Run(context.Background()))
}
