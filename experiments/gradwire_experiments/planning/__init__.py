"""`gradwire plan`: from a model or a profile and a cluster, to a plan that is printed, drawn and saved."""
