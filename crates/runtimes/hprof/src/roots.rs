//! The roots: those that the file lists, and the classes that are never unloaded with their static fields.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::RootSet;
use tospace_java::hprof::dump;
use tospace_java::{Basic, quoted};
use tospace_protocol::{Address, Completeness, Frame, Root};

use crate::heap::Heap;
use crate::records::RootRecord;
use crate::threads::Thread;

const LONGEST_NAME: usize = 100;

fn root(kind: &str, name: Arc<str>, address: Address) -> Root {
    Root { kind: kind.into(), name, address, ..Root::default() }
}

impl Heap {
    /// Of two roots that hold one object, the one that says more to a reader comes first.
    pub fn read_roots(&self) -> RootSet {
        let (mut roots, mut classes) = (Vec::new(), Vec::new());
        for (type_id, class) in self.schema.classes.iter().filter(|(_, class)| class.id != 0) {
            // The statics of a class that can be unloaded live only as long as it does.
            let (mirror, weak) = (self.index.address(class.id), self.unloadable[type_id.0 as usize].is_some());
            for field in
                class.statics.iter().filter(|it| it.is_declared && it.basic == Basic::Reference && it.bits != 0)
            {
                let (name, address) = (format!("{}.{}", class.name, field.name), self.index.address(field.bits));
                roots.push(Root { weak, slot: Some(mirror + field.offset), ..root("static", name.into(), address) });
            }
            let loader = if class.loader == 0 { "the boot class loader" } else { "a built-in class loader" };
            classes.extend((!weak).then(|| root("class", loader.into(), mirror)));
        }
        let java = self.java();
        let named = |thread: Thread| {
            let name = thread.object.and_then(|it| java.thread_name(&it, LONGEST_NAME).ok()?);
            let name = name.map(|name| quoted(&Vec::from_iter(name.encode_utf16()), '"'));
            (thread.serial, (format!("thread {}", name.unwrap_or_else(|| thread.id.to_string())), thread))
        };
        let threads = self.threads_listed().into_iter().map(named).collect();
        let is_new = |record: &&RootRecord| {
            let class = self.schema.classes.with_id(record.id).filter(|_| record.tag == dump::ROOT_STICKY_CLASS);
            class.is_none_or(|class| self.unloadable[class.0 as usize].is_some())
        };
        let listed = self.roots.iter().filter(is_new).map(|record| self.listed_root(record, &threads));
        let (of_threads, others): (Vec<_>, Vec<_>) = listed.partition(|root| root.thread.is_some());
        roots.extend([of_threads, classes, others].into_iter().flatten());
        roots.retain(|root| self.find(root.address).is_some());
        RootSet { roots, completeness: Completeness::COMPLETE }
    }

    fn listed_root(&self, record: &RootRecord, threads: &FxHashMap<u32, (String, Thread)>) -> Root {
        let (kind, name) = match record.tag {
            dump::ROOT_THREAD_OBJECT => ("thread", "a thread"),
            dump::ROOT_JAVA_FRAME | dump::ROOT_NATIVE_STACK => ("stack", "a thread"),
            dump::ROOT_JNI_LOCAL => ("jni-local", "a thread"),
            dump::ROOT_JNI_GLOBAL => ("jni", "JNI Global"),
            dump::ROOT_STICKY_CLASS => ("class", "the JVM"),
            dump::ROOT_MONITOR_USED => ("vm", "a monitor in use"),
            _ => ("vm", "the JVM"),
        };
        let address = self.index.address(record.id);
        let Some((name, thread)) = record.thread.and_then(|serial| threads.get(&serial)) else {
            return root(kind, name.into(), address);
        };
        let frame = record.place.filter(|_| record.tag != dump::ROOT_THREAD_OBJECT);
        let name = match frame.and_then(|index| self.frame_of(thread, index as usize)) {
            Some(Frame { function: Some(function), file, line, .. }) => {
                let line = line.map(|line| format!(":{line}")).unwrap_or_default();
                format!("{name}, {function}{}", file.map(|file| format!("({file}{line})")).unwrap_or_default())
            }
            _ => name.clone(),
        };
        Root { thread: Some(thread.id), ..root(kind, name.into(), address) }
    }
}
