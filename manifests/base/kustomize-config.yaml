# Fields that an overlay's `namespace:` must also rewrite.
namespace:
  - {kind: FlowSchema, path: spec/rules/subjects/serviceAccount/namespace}
