//! How roots and the links of a path are ranked and spelled, for every answer and frontend alike.

use std::fmt::{self, Display};

use crate::{Link, Root};

/// How well a root explains why an object is alive, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RootClass {
    /// A static field or a global variable.
    Named,
    /// A thread, a class or a handle.
    Lasting,
    Frame,
    Conservative,
}

impl Root {
    /// Whether it ends when a function returns.
    pub fn is_frame(&self) -> bool {
        matches!(&*self.kind, "stack" | "register" | "jni-local") || self.thread.is_some() && &*self.kind != "thread"
    }

    pub fn class(&self) -> RootClass {
        match &*self.kind {
            _ if self.conservative => RootClass::Conservative,
            _ if self.is_frame() => RootClass::Frame,
            "static" | "global" | "module" => RootClass::Named,
            _ => RootClass::Lasting,
        }
    }

    /// Whether its name is one in the program's source, so that a field can follow it.
    pub fn is_variable(&self) -> bool {
        self.class() == RootClass::Named && (&*self.kind == "module" || !self.name.contains(' '))
    }

    /// The same root without the quoted part of its name, which is all of it that the program made at run time.
    pub fn anonymous(&self) -> Self {
        let (Some((before, _)), Some((_, after))) = (self.name.split_once('"'), self.name.rsplit_once('"')) else {
            return self.clone();
        };
        Self { name: format!("{}{}", before.trim_end(), after.trim_start_matches('…')).into(), ..self.clone() }
    }

    /// How far it can be trusted, to follow its name.
    pub fn caveat(&self) -> &'static str {
        match (self.weak, self.conservative) {
            (true, _) => " (weak)",
            (_, true) => " (found by scanning; may be no pointer)",
            _ => "",
        }
    }
}

/// `static Shop.orders`, `thread "main"` or `stack of thread "main", Shop.run(Shop.java:3)`.
impl Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, .. } = self;
        let mut words = name.split('"').next().unwrap_or_default().split([' ', ',']);
        match words.clone().next() {
            _ if words.any(|word| word.eq_ignore_ascii_case(kind)) => write!(f, "{name}"),
            Some("thread") if self.is_frame() => write!(f, "{kind} of {name}"),
            _ => write!(f, "{kind} {name}"),
        }?;
        f.write_str(self.caveat())
    }
}

impl Link {
    /// Its object's type and name.
    pub fn object(&self) -> String {
        named(&self.type_name, self.name.as_deref())
    }

    /// `.next`, `[3]` or `["key"]`, and how often that repeats.
    pub fn onward(&self) -> String {
        let onward = match (&self.key, &self.field) {
            (Some(key), _) => return key.clone(),
            (_, Some(field)) if field.starts_with('[') => field.clone(),
            (_, Some(field)) if field.starts_with("captured ") => format!(" → {field}"),
            (_, Some(field)) => format!(".{field}"),
            (None, None) => String::new(),
        };
        self.repeats.map_or(onward.clone(), |more| format!("{onward} (and {more} more like it)"))
    }
}

/// `class Shop` for a class object, `java.lang.Thread "main"` for an object with a quoted name, and else the type.
pub fn named(type_name: &str, name: Option<&str>) -> String {
    match name {
        Some(name) if name.starts_with('"') => format!("{type_name} {name}"),
        Some(name) => format!("class {name}"),
        None => type_name.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_says_its_kind_once_and_can_leave_out_its_threads_name() {
        let cases = [
            ("static", "Shop.orders", "static Shop.orders", "static Shop.orders"),
            ("vm", "VM Global", "VM Global", "VM Global"),
            ("thread", r#"thread "a \"b\""…"#, r#"thread "a \"b\""…"#, "thread"),
            (
                "stack",
                r#"thread "my stack", A.b(A.java:1)"#,
                r#"stack of thread "my stack", A.b(A.java:1)"#,
                "stack of thread, A.b(A.java:1)",
            ),
        ];
        for (kind, name, spelled, anonymous) in cases {
            let root = Root { kind: kind.into(), name: name.into(), ..Root::default() };
            assert_eq!([root.to_string(), root.anonymous().to_string()], [spelled, anonymous]);
        }
    }
}
