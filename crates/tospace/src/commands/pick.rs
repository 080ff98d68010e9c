//! Choosing objects: by address, by name, by type or by root.

use tospace_protocol::*;

use crate::context::{Context, Result};
use crate::output::remark;
use crate::place::Place;
use crate::target::invalid;
use crate::text::count;

/// How many instances `--type` picks unless told.
const INSTANCES: u64 = 1000;

#[derive(clap::Args, Default)]
pub struct Search {
    /// In place of ADDR: by type
    #[arg(long = "type", value_name = "TYPE", group = "choice")]
    pub type_name: Option<String>,
    /// In place of ADDR: the object that a static or global holds, such as Shop.orders
    #[arg(long, value_name = "NAME", group = "choice")]
    pub root: Option<String>,
}

/// Any number of objects.
#[derive(clap::Args, Default)]
pub struct Pick {
    /// An address as gdb or a crash log prints it; 0x…@gc is refused if objects may have moved since
    #[arg(value_name = "ADDR", group = "choice")]
    pub places: Vec<Place>,
    #[command(flatten)]
    pub search: Search,
    /// Take at most this many instances of the type [default: 1000]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,
}

/// One object: of a type, the first instance.
#[derive(clap::Args)]
pub struct PickOne {
    /// An address as gdb or a crash log prints it; 0x…@gc is refused if objects may have moved since
    #[arg(value_name = "ADDR", group = "choice")]
    place: Option<Place>,
    #[command(flatten)]
    search: Search,
}

impl From<PickOne> for Pick {
    fn from(one: PickOne) -> Self {
        Self { places: one.place.into_iter().collect(), search: one.search, limit: Some(1) }
    }
}

impl PickOne {
    pub fn ask<T>(self, cx: &mut Context, ask: impl FnOnce(&mut Context, AddressParams) -> Result<T>) -> Result<T> {
        Pick::from(self).ask(cx, |cx, picked| ask(cx, AddressParams { address: picked.addresses[0], gc: picked.gc }))
    }
}

impl Pick {
    fn is_search(&self) -> bool {
        self.search.type_name.is_some() || self.search.root.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty() && !self.is_search()
    }

    /// Gives `ask` the addresses, at least one, within the pause in which they were picked.
    pub fn ask<T>(&self, cx: &mut Context, ask: impl FnOnce(&mut Context, AddressesParams) -> Result<T>) -> Result<T> {
        if self.is_empty() {
            return Err(invalid("say which object: give an address, --type TYPE or --root NAME"));
        }
        let is_lookup = self.is_search() || self.places.iter().any(|place| matches!(place, Place::Held(_)));
        let pick_and_ask = |cx: &mut Context| {
            let picked = if self.is_search() { self.find(cx)? } else { self.addresses(cx)? };
            let is_cut = self.is_search() && self.limit.is_none() && picked.addresses.len() as u64 == INSTANCES;
            Ok((ask(cx, picked)?, is_cut))
        };
        let (answer, is_cut) = if is_lookup { cx.still(pick_and_ask) } else { pick_and_ask(cx) }?;
        if is_cut {
            remark(format_args!("took the first {} instances: --limit N takes more", count(INSTANCES)));
        }
        Ok(answer)
    }

    fn find(&self, cx: &mut Context) -> Result<AddressesParams> {
        let Search { type_name, root } = &self.search;
        let limit = Some(self.limit.unwrap_or(INSTANCES));
        let params = FindParams { type_name: type_name.clone(), root: root.clone(), limit, hold: false };
        let found = cx.call::<methods::HeapFind>(params)?;
        if found.addresses.is_empty() {
            let searched = if found.complete { "the heap" } else { "the part of the heap that could be searched" };
            let message = match type_name {
                Some(name) => format!("there is no instance of {name} in {searched}"),
                None => format!("{} holds no object", root.as_deref().unwrap_or_default()),
            };
            return Err(Error::new(ErrorKind::NoObject, message));
        }
        Ok(AddressesParams { gc: Some(found.gc), addresses: found.answer.addresses })
    }

    fn addresses(&self, cx: &mut Context) -> Result<AddressesParams> {
        let mut picked = AddressesParams::default();
        for &place in &self.places {
            picked.addresses.push(match place {
                Place::Held(number) => address_of(cx, number)?,
                Place::Address(address, None) => address,
                Place::Address(address, Some(gc)) if *picked.gc.get_or_insert(gc) == gc => address,
                Place::Address(..) => {
                    let message = "these addresses are from different collections, so some are stale: find them again";
                    return Err(Error::new(ErrorKind::StaleGc, message));
                }
            });
        }
        Ok(picked)
    }
}

fn address_of(cx: &mut Context, number: usize) -> Result<Address> {
    let handles = vec![cx.names.handle(number)?];
    let held = cx.call::<methods::RefGet>(HandlesParams { handles })?.answer.refs.pop().unwrap_or_default();
    held.address.filter(|_| !matches!(held.status, ObjectStatus::Dead | ObjectStatus::Lost)).ok_or_else(|| {
        Error::new(ErrorKind::NoObject, format!("${number} is {}: `history ${number}` says where it was", held.status))
    })
}

/// Takes hold of the picked objects and names them. If an address has no object, none is newly held.
pub fn hold(cx: &mut Context, pick: &Pick) -> Result<At<Refs>> {
    cx.still(|cx| {
        pick.ask(cx, |cx, picked| {
            let made = cx.call::<methods::RefMake>(picked.clone())?.answer.handles;
            let missing = made.iter().position(Option::is_none).map(|index| picked.addresses[index]);
            let mut seen = std::collections::HashSet::new();
            let mut handles: Vec<_> = made.into_iter().flatten().filter(|it| seen.insert(it.clone())).collect();
            if let Some(address) = missing {
                handles.retain(|handle| !cx.names.contains(handle));
                cx.call::<methods::RefRelease>(HandlesParams { handles })?;
                let message = format!("there is no object at {address}: `status` says what is there");
                return Err(Error::new(ErrorKind::NoObject, message));
            }
            let held = cx.call::<methods::RefGet>(HandlesParams { handles })?;
            held.refs.iter().for_each(|it| cx.names.add(&it.handle, &it.type_name));
            Ok(held)
        })
    })
}
