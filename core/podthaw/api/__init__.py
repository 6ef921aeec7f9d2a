"""The custom resources as typed records. The CRDs are generated from them."""
