//! The census, the search for the block around an address, and the mark of reachable blocks.

use std::sync::Arc;

use tospace_job::Job;
use tospace_native::{Accounts, locate, unreachable_blocks};
use tospace_symbols::Modules;

use crate::Outcome;
use crate::overlay::Questions;

pub fn questions(modules: Arc<Modules>) -> Questions {
    let accounts = Accounts::new(modules.clone());
    let map = accounts.snapshot(None, Some(true), &Job::default()).unwrap().map.unwrap();
    let samples: Vec<_> = map.iter().map(|region| region.start + 3000).collect();
    Box::new(move |_| {
        let found = locate(&modules, &[], &samples, &Job::default()).unwrap().found;
        assert!(found.iter().zip(&samples).all(|(it, &at)| it.as_ref().is_none_or(|it| it.start + it.offset == at)));
        unreachable_blocks(&modules, &[], &mut Vec::new(), &Job::default()).unwrap();
        let snapshot = accounts.snapshot(None, Some(true), &Job::default()).unwrap();
        assert!(snapshot.map.unwrap().is_sorted_by(|one, next| one.end <= next.start));
        assert!(snapshot.categories.iter().all(|it| (0..=it.reserved).contains(&it.committed)));
        Outcome::of(snapshot.malloc.in_use.map(|_| snapshot.notes.is_empty()).ok_or(()))
    })
}
