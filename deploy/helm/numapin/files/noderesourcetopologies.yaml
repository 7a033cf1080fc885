# The NodeResourceTopology API is shared with other exporters and with scheduler-plugins.
# The chart installs this definition only if the cluster has none.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: noderesourcetopologies.topology.node.k8s.io
  annotations:
    # Required of every k8s.io group. Kubernetes approved the upstream definition, not this rendering of it.
    api-approved.kubernetes.io: "unapproved, follows the noderesourcetopology-api project"
spec:
  group: topology.node.k8s.io
  scope: Cluster
  names:
    kind: NodeResourceTopology
    listKind: NodeResourceTopologyList
    singular: noderesourcetopology
    plural: noderesourcetopologies
    shortNames: [node-res-topo, nrt]
  versions:
    - name: v1alpha2
      served: true
      storage: true
      additionalPrinterColumns:
        - name: Policy
          type: string
          jsonPath: .attributes[?(@.name=="topologyManagerPolicy")].value
        - name: Free CPUs
          description: Of each zone, in order.
          type: string
          jsonPath: .attributes[?(@.name=="numapin.dev/free-cpus")].value
        - name: Age
          type: date
          jsonPath: .metadata.creationTimestamp
      schema:
        openAPIV3Schema:
          description: The zones of the node with the same name, and what is left in each.
          type: object
          required: [zones]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            attributes:
              description: Facts about the whole node, such as topologyManagerPolicy.
              type: array
              items: &attribute
                type: object
                required: [name, value]
                properties:
                  name: {type: string}
                  value: {type: string}
            topologyPolicies:
              description: Deprecated in favour of attributes.
              type: array
              items: {type: string}
            zones:
              type: array
              items:
                type: object
                required: [name, type]
                properties:
                  name: {type: string}
                  type:
                    description: The scheduler reads only zones of type Node, named node-<id>.
                    type: string
                  parent:
                    description: The name of the zone that contains this one.
                    type: string
                  attributes:
                    type: array
                    items: *attribute
                  costs:
                    description: The distance to each zone, this one included.
                    type: array
                    items:
                      type: object
                      required: [name, value]
                      properties:
                        name: {type: string}
                        value: {type: integer, format: int64}
                  resources:
                    description: Per resource, the zone's total, what pods may use, and what they have left of that.
                    type: array
                    items:
                      type: object
                      required: [name, capacity, allocatable, available]
                      properties:
                        name: {type: string}
                        capacity: &quantity
                          x-kubernetes-int-or-string: true
                          pattern: '^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                        allocatable: *quantity
                        available: *quantity
