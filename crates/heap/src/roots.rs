//! The roots as users see them.

use tospace_job::Job;
use tospace_protocol::{Found, Root, Roots};

use crate::names::suggest;
use crate::{HeapError, HeapView, Located, RootSet, StartTable};

/// Every exact root, and the conservative ones that lead to an object.
pub fn roots(view: &dyn HeapView, starts: &StartTable, job: &Job) -> Result<Roots, HeapError> {
    let set = view.roots()?;
    Ok(Roots { roots: resolve(view, starts, set.roots, job)?, completeness: view.completeness().and(set.completeness) })
}

/// The objects that the roots of one name hold.
pub fn find_root(view: &dyn HeapView, starts: &StartTable, name: &str, job: &Job) -> Result<Found, HeapError> {
    let RootSet { roots, completeness } = view.roots()?;
    let (named, others): (Vec<_>, Vec<_>) = roots.into_iter().partition(|root| *root.name == *name.trim());
    if named.is_empty() {
        let near = suggest(name, others.iter().map(|root| &*root.name));
        let unlisted = completeness.gaps().first().map(|gap| format!("it may not be listed, as {}", gap.reason));
        let remedy = near.or(unlisted).unwrap_or("it may be null, or the list of roots may spell it otherwise".into());
        return Err(HeapError::UnknownRoot(format!("no root named {name:?} holds an object: {remedy}")));
    }
    let mut addresses: Vec<_> = resolve(view, starts, named, job)?.iter().map(|root| root.address).collect();
    addresses.sort_unstable();
    addresses.dedup();
    Ok(Found::at(addresses, view.completeness().and(completeness)))
}

/// Makes each root name the present address of its object. An exact root that leads to none keeps its value.
fn resolve(view: &dyn HeapView, starts: &StartTable, roots: Vec<Root>, job: &Job) -> Result<Vec<Root>, HeapError> {
    let values: Vec<_> = roots.iter().map(|root| root.address).collect();
    let resolved = |(root, located): (Root, Located)| match located {
        Located::Object { object, .. } => Some(Root { address: object.address, ..root }),
        Located::Forwarder { to: Some(address), .. } => Some(Root { address, ..root }),
        _ => (!root.conservative).then_some(root),
    };
    Ok(roots.into_iter().zip(starts.locate(view, &values, job)?).filter_map(resolved).collect())
}
