"""The backend for a model that Megatron trains. Only a host that runs on Megatron imports it."""
