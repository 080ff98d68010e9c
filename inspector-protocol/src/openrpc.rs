//! The OpenRPC document, generated from the types.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use crate::methods::{Method, Notification, Visitor, visit_all};
use crate::{ErrorKind, PROTOCOL_VERSION};

struct Document {
    schemas: SchemaGenerator,
    methods: Vec<Value>,
}

impl Document {
    fn entry<Params: JsonSchema>(&mut self, name: &str, summary: &str) -> Value {
        let schema = Params::json_schema(&mut self.schemas).to_value();
        let required = |name: &str| schema["required"].as_array().is_some_and(|names| names.contains(&name.into()));
        let members = schema["properties"].as_object().into_iter().flatten();
        let mut params: Vec<_> =
            members.map(|(name, it)| json!({ "name": name, "required": required(name), "schema": it })).collect();
        // OpenRPC wants required params first.
        params.sort_by_key(|param| param["required"] == false);
        json!({ "name": name, "summary": summary, "paramStructure": "by-name", "params": params })
    }
}

impl Visitor for Document {
    fn method<M: Method>(&mut self) {
        let mut entry = self.entry::<M::Params>(M::NAME, M::SUMMARY);
        entry["result"] = json!({ "name": "result", "schema": self.schemas.subschema_for::<M::Result>() });
        self.methods.push(entry);
    }

    /// In OpenRPC a notification is a method with no result.
    fn notification<N: Notification>(&mut self) {
        let entry = self.entry::<N>(N::NAME, N::SUMMARY);
        self.methods.push(entry);
    }
}

pub fn document() -> Value {
    let settings = SchemaSettings::draft07().with(|it| it.definitions_path = "/components/schemas".into());
    let mut document = Document { schemas: settings.into_generator(), methods: Vec::new() };
    visit_all(&mut document);
    document.schemas.subschema_for::<ErrorKind>();
    json!({
        "openrpc": "1.3.2",
        "info": { "title": "tospace", "version": PROTOCOL_VERSION.to_string() },
        "methods": document.methods,
        "components": { "schemas": document.schemas.take_definitions(true) },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reference_has_its_schema() {
        let document = document();
        let text = document.to_string();
        let names: Vec<_> =
            text.split("\"#/components/schemas/").skip(1).filter_map(|it| it.split('"').next()).collect();
        assert!(names.contains(&"Address"));
        for name in names {
            assert!(document["components"]["schemas"].get(name).is_some(), "{name}");
        }
    }
}
