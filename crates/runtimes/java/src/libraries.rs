//! The engine's questions, answered for Java.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use tospace_heap::{CollectionEntry, CollectionSize, Libraries, Object, TypeId, TypeKind, Value};
use tospace_protocol::Address;

use crate::reader::clamp;
use crate::{Basic, Objects, Reader, Result, value};

const LONGEST_NAME: usize = 1000;
const JDK_PACKAGES: [&str; 5] = ["java.", "javax.", "jdk.", "sun.", "com.sun."];
const TOMCAT_LOADER: &str = "org.apache.catalina.loader.WebappClassLoaderBase";

impl<O: Objects> Reader<O> {
    /// The object at the end of a chain of fields, of any class.
    fn along(&self, object: &Object, fields: &[&str]) -> Result<Option<Object>> {
        fields.iter().try_fold(Some(*object), |object, name| {
            let value = object.map(|object| self.field(&object, name)).transpose()?.flatten();
            Ok(value.and_then(|value| self.object_at(value.target()?)))
        })
    }
}

fn entry(key: Option<u64>, bits: u64) -> CollectionEntry {
    CollectionEntry { key: key.map(|key| value(Basic::Reference, key)), value: value(Basic::Reference, bits) }
}

impl<O: Objects> Libraries for Reader<O> {
    fn object_at(&self, pointer: Address) -> Option<Object> {
        self.objects.object_at(pointer)
    }

    fn kind(&self, type_id: TypeId) -> TypeKind {
        self.class(type_id).map_or(TypeKind::Other, |class| class.kind)
    }

    fn supertypes(&self, type_id: TypeId) -> Vec<Arc<str>> {
        let Ok(class) = self.class(type_id) else { return Vec::new() };
        class.ancestors[1..].iter().map(|(_, name)| name.clone()).chain(self.objects.interfaces(type_id)).collect()
    }

    fn represented_type(&self, class: &Object) -> Result<Option<TypeId>> {
        if self.kind(class.type_id) == TypeKind::Class { self.objects.mirrored(class) } else { Ok(None) }
    }

    fn loader(&self, type_id: TypeId) -> Result<Option<Address>> {
        self.objects.loader(type_id)
    }

    fn loaders(&self, types: &[TypeId]) -> Result<Vec<Option<Address>>> {
        self.objects.loaders(types)
    }

    fn name(&self, object: &Object) -> Result<Option<String>> {
        let name = match self.kind(object.type_id) {
            _ if self.is_instance(object, TOMCAT_LOADER) => self.along(object, &["resources", "context", "name"])?,
            TypeKind::Thread => return self.thread_name(object, LONGEST_NAME),
            TypeKind::ClassLoader => self.follow_optional(object, "name")?,
            _ => None,
        };
        name.map_or(Ok(None), |name| self.string(&name, LONGEST_NAME))
    }

    fn is_closed(&self, loader: &Object) -> Result<bool> {
        if self.is_instance(loader, TOMCAT_LOADER) {
            let state = self.along(loader, &["state"])?.map(|state| self.constant_name(&state, LONGEST_NAME));
            return Ok(matches!(state.transpose()?.flatten().as_deref(), Some("STOPPED" | "DESTROYING" | "DESTROYED")));
        }
        let closed = self.follow_optional(loader, "ucp")?.map(|path| self.field(&path, "closed")).transpose()?;
        Ok(closed.flatten() == Some(Value::Bool(true)))
    }

    fn is_serving(&self, loader: &Object) -> Result<bool> {
        Ok(self.is_instance(loader, TOMCAT_LOADER) && !self.is_closed(loader)?)
    }

    /// A hidden class has `/0x…` after the name in its class file.
    fn base_name(&self, type_name: &str) -> Option<String> {
        let (base, suffix) = type_name.split_once("/0x")?;
        Some(base.to_owned() + suffix.trim_start_matches(|digit: char| digit.is_ascii_hexdigit()))
    }

    fn is_library(&self, type_name: &str) -> bool {
        // One of Netty's buffers is often a wrapper or a composite of others.
        JDK_PACKAGES.iter().any(|package| type_name.starts_with(package)) || type_name.contains("io.netty.buffer.")
    }

    fn declaring_type(&self, type_id: TypeId, field: &str) -> Option<Arc<str>> {
        let class = self.class(type_id).ok()?;
        let index = class.fields.iter().rposition(|it| *it.name == *field)?;
        let has_it = |(id, _): &&(TypeId, Arc<str>)| self.class(*id).is_ok_and(|it| it.fields.len() > index);
        class.ancestors[1..].iter().take_while(has_it).last().map(|(_, name)| name.clone())
    }

    fn field(&self, object: &Object, name: &str) -> Result<Option<Value>> {
        let class = self.class(object.type_id)?;
        if class.element.is_some() && name == "length" {
            return Ok(Some(Value::Integer(self.array(object)?.1.into())));
        }
        if class.kind == TypeKind::Class
            && let Some(mirrored) = self.objects.mirrored(object)?
            && let Some((basic, bits)) = self.objects.static_field(mirrored, name)?
        {
            return Ok(Some(value(basic, bits)));
        }
        let field = class.fields.iter().rfind(|field| *field.name == *name);
        field.map(|field| Ok(value(field.basic, self.objects.bits(object, field)?))).transpose()
    }

    fn statics(&self, type_name: &str, field: &str) -> Result<Vec<Value>> {
        let classes = self.objects.classes_named(type_name)?.into_iter();
        let fields = classes.filter_map(|class| self.objects.static_field(class, field).transpose());
        fields.map(|field| field.map(|(basic, bits)| value(basic, bits))).collect()
    }

    fn size(&self, collection: &Object) -> Result<Option<CollectionSize>> {
        self.collection_size(collection)
    }

    fn entries(&self, collection: &Object, each: &mut dyn FnMut(CollectionEntry) -> ControlFlow<()>) -> Result<()> {
        self.collection_entries(collection, &mut |key, value| each(entry(key, value)))
    }

    fn entry_in(&self, part: &Object) -> Result<Option<CollectionEntry>> {
        if self.kind(part.type_id) != TypeKind::CollectionPart {
            return Ok(None);
        }
        Ok(self.node_entry(part)?.map(|(key, value)| entry(key, value)))
    }

    fn scalar(&self, object: &Object, limit: usize) -> Result<Option<Value>> {
        let class = self.class(object.type_id)?;
        let is_atomic = ["Integer", "Long"]
            .iter()
            .any(|it| class.name.strip_prefix("java.util.concurrent.atomic.Atomic") == Some(it));
        if class.kind == TypeKind::Box || is_atomic {
            return Ok(self.member(object, "value")?.map(|(basic, bits)| value(basic, bits)));
        }
        Ok(self.string(object, limit)?.or(self.constant_name(object, limit)?).map(Value::Text))
    }

    fn bytes(&self, array: &Object, range: Range<u64>) -> Result<Option<(Vec<u8>, u64)>> {
        if self.kind(array.type_id) == TypeKind::String {
            let value =
                self.follow(array, "value")?.filter(|value| self.kind(value.type_id) == TypeKind::PrimitiveArray);
            let mut read = value.map(|value| self.bytes(&value, range)).transpose()?.flatten();
            let coder = self.member(array, "coder")?.map(|(_, coder)| coder as u8);
            read.iter_mut().for_each(|(bytes, _)| bytes.extend(coder));
            return Ok(read);
        }
        let Some(size) = self.class(array.type_id)?.element.and_then(Basic::primitive_size) else { return Ok(None) };
        let (element, length) = self.array(array)?;
        let range = clamp(range, length * size);
        let mut bytes = self.objects.primitives(array, element, range.start / size..range.end.div_ceil(size))?;
        bytes.drain(..(range.start % size) as usize);
        bytes.truncate((range.end - range.start) as usize);
        Ok(Some((bytes, length * size)))
    }
}
