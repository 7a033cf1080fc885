// dra-allocator allocates claims as the scheduler does, with upstream's own allocator and its default features.
// It reads one question from each line of its input, and answers with one line.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	core "k8s.io/api/core/v1"
	resource "k8s.io/api/resource/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"
)

const patience = 60 * time.Second

type question struct {
	Node      string
	Classes   classes
	Slices    []*resource.ResourceSlice
	Allocated []resource.AllocationResult
	Claim     *resource.ResourceClaim
}

// An answer with neither field means that the pod stays Pending.
type answer struct {
	Allocation *resource.AllocationResult `json:"allocation,omitempty"`
	Error      string                     `json:"error,omitempty"`
}

type classes []*resource.DeviceClass

func (all classes) List() ([]*resource.DeviceClass, error) { return all, nil }

func (all classes) Get(name string) (*resource.DeviceClass, error) {
	for _, class := range all {
		if class.Name == name {
			return class, nil
		}
	}
	return nil, fmt.Errorf("there is no class %q", name)
}

func main() {
	input, output := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	input.DisallowUnknownFields() // so that a misspelt field of a slice fails the test
	expressions := cel.NewCache(100, cel.Features{EnableConsumableCapacity: true})
	for {
		var asked question
		if err := input.Decode(&asked); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		var reply answer
		if results, err := allocate(asked, expressions); err != nil {
			reply.Error = err.Error()
		} else if len(results) > 0 {
			reply.Allocation = &results[0]
		}
		if err := output.Encode(reply); err != nil {
			log.Fatal(err)
		}
	}
}

func allocate(asked question, expressions *cel.Cache) ([]resource.AllocationResult, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	features := structured.Features{
		AdminAccess:            true,
		ConsumableCapacity:     true,
		DeviceBindingAndStatus: true,
		DeviceTaints:           true,
		PartitionableDevices:   true,
		PrioritizedList:        true,
	}
	allocator, err := structured.NewAllocator(ctx, features, inUse(asked.Allocated), asked.Classes, asked.Slices, expressions)
	if err != nil {
		return nil, err
	}
	node := &core.Node{ObjectMeta: meta.ObjectMeta{Name: asked.Node}}
	return allocator.Allocate(ctx, node, []*resource.ResourceClaim{asked.Claim})
}

func inUse(allocations []resource.AllocationResult) structured.AllocatedState {
	state := structured.AllocatedState{
		AllocatedDevices:         sets.New[structured.DeviceID](),
		AllocatedSharedDeviceIDs: sets.New[structured.SharedDeviceID](),
		AggregatedCapacity:       structured.NewConsumedCapacityCollection(),
	}
	for _, allocation := range allocations {
		for _, result := range allocation.Devices.Results {
			device := structured.MakeDeviceID(result.Driver, result.Pool, result.Device)
			switch {
			case result.AdminAccess != nil && *result.AdminAccess:
			case result.ShareID == nil:
				state.AllocatedDevices.Insert(device)
			default:
				state.AllocatedSharedDeviceIDs.Insert(structured.MakeSharedDeviceID(device, result.ShareID))
				state.AggregatedCapacity.Insert(structured.NewDeviceConsumedCapacity(device, result.ConsumedCapacity))
			}
		}
	}
	return state
}
