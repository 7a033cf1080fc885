"""The kubelet's side: the DRA driver."""
