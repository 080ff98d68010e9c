//! The roots as users see them.

use tospace_job::Job;
use tospace_protocol::{Found, Root, Roots};

use crate::names::suggest;
use crate::{HeapError, HeapView, Located, Marks};

/// Every exact root, and the conservative ones that lead to an object.
pub fn roots(view: &dyn HeapView, marks: &Marks, job: &Job) -> Result<Roots, HeapError> {
    let set = view.roots()?;
    Ok(Roots { roots: resolve(view, marks, set.roots, job)?, complete: set.complete })
}

/// The objects that the roots of one name hold.
pub fn find_root(view: &dyn HeapView, marks: &Marks, name: &str, job: &Job) -> Result<Found, HeapError> {
    let (named, others): (Vec<_>, Vec<_>) =
        view.roots()?.roots.into_iter().partition(|root| *root.name == *name.trim());
    if named.is_empty() {
        let near = suggest(name, others.iter().map(|root| &*root.name));
        let remedy = near.as_deref().unwrap_or("it may be null, or the list of roots may spell it otherwise");
        return Err(HeapError::UnknownRoot(format!("no root named {name:?} holds an object: {remedy}")));
    }
    let mut addresses: Vec<_> = resolve(view, marks, named, job)?.iter().map(|root| root.address).collect();
    addresses.sort_unstable();
    addresses.dedup();
    Ok(Found { addresses, handles: None, complete: true, gaps: Vec::new() })
}

/// Makes each root name the present address of its object. An exact root that leads to none keeps its value.
fn resolve(view: &dyn HeapView, marks: &Marks, roots: Vec<Root>, job: &Job) -> Result<Vec<Root>, HeapError> {
    let values: Vec<_> = roots.iter().map(|root| root.address).collect();
    let resolved = |(root, located): (Root, Located)| match located {
        Located::Object { object, .. } => Some(Root { address: object.address, ..root }),
        Located::Forwarder { to: Some(address), .. } => Some(Root { address, ..root }),
        _ => (!root.conservative).then_some(root),
    };
    Ok(roots.into_iter().zip(marks.locate(view, &values, job)?).filter_map(resolved).collect())
}
