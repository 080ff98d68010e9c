//! What the names in a description stand for: the VM's DWARF first, and then its symbols.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use tospace_heap::suggest;
use tospace_symbols::{Declaration, Declarations, Layout, Module, Modules, Symbol, TypeRef, demangle, ends_in};
use tospace_target::Address;

use super::Node;
use super::typed::Value;

/// The module that holds a VM, among the target's others.
pub(crate) struct Program<'a> {
    modules: &'a Modules,
    module: Option<Arc<Module>>,
    declarations: Option<Declarations>,
    /// The module's own, read once: a description may name hundreds.
    symbols: OnceCell<Vec<(String, Range<Address>)>>,
}

impl<'a> Program<'a> {
    pub fn new(modules: &'a Modules, module: Option<Arc<Module>>) -> Self {
        Self { modules, declarations: module.as_deref().and_then(Declarations::of), module, symbols: OnceCell::new() }
    }

    /// A variable, a constant, or a function's address.
    pub(super) fn value(&self, name: &str) -> Result<Option<Value>, String> {
        let mut found = self.find(name);
        found.retain(|(_, declaration)| !matches!(declaration, Declaration::Type(_)));
        // After link-time optimisation, a variable has one entry with its name and another with its place.
        if found.iter().any(|(_, declaration)| matches!(declaration, Declaration::Variable { .. })) {
            found.retain(|(_, declaration)| *declaration != Declaration::Unplaced);
        }
        let identity = |declaration: &Declaration| match *declaration {
            Declaration::Variable { address, .. } => Some(address.0),
            Declaration::Constant(value) => Some(value),
            _ => None,
        };
        if found.iter().any(|(_, other)| identity(other) != identity(&found[0].1)) {
            return Err(ambiguous(name, found.into_iter().map(|(path, _)| path)));
        }
        Ok(match found.first().map(|&(_, declaration)| declaration) {
            Some(Declaration::Variable { address, of }) => Some(Value::place(Node::Constant(address.0), of)),
            Some(Declaration::Constant(value)) => Some(Value::Number(Node::Constant(value))),
            Some(_) => {
                return Err(format!(
                    "`{name}` has no fixed address: it is thread-local, or the compiler took it apart. Reach it \
                     through another variable, or build with less optimisation"
                ));
            }
            None => self.symbol(name)?.map(|symbol| match self.is_code(symbol.start) {
                true => Value::Number(Node::Constant(symbol.start.0)),
                false => Value::Symbol(symbol),
            }),
        })
    }

    /// A type. Units repeat the types that they share, so only those of different sizes or paths are rivals.
    pub fn type_named(&self, name: &str) -> Result<TypeRef, String> {
        let types = self.find(name).into_iter().filter_map(|(path, declaration)| match declaration {
            Declaration::Type(of) => Some((path, of, self.layout(of).ok()?.size)),
            _ => None,
        });
        let types: Vec<_> = types.collect();
        let Some((path, of, size)) = types.first() else {
            let advice = "a compiler leaves out a type that no variable has: see -fno-eliminate-unused-debug-types";
            let unknown = self.unknown("type", name, &[]);
            return Err(if self.declarations.is_some() { format!("{unknown} ({advice})") } else { unknown });
        };
        if types.iter().any(|other| (&other.0, &other.2) != (path, size)) {
            return Err(ambiguous(name, types.into_iter().map(|(path, ..)| path)));
        }
        Ok(*of)
    }

    pub fn layout(&self, of: TypeRef) -> Result<Layout, String> {
        let layout = self.declarations.as_ref().and_then(|declarations| declarations.layout(of));
        layout.ok_or_else(|| "the DWARF does not define this type: read it with u64(ADDRESS) and the like".into())
    }

    /// The function that starts at, or holds, an address.
    pub fn function_at(&self, address: Address) -> Option<Range<Address>> {
        let module = self.modules.at(address).filter(|_| self.is_code(address))?;
        Some(address..module.symbol_at(address).map_or(address + 1, |symbol| symbol.address + symbol.size.max(1)))
    }

    /// What to add to an address in the VM's file.
    pub(super) fn bias(&self) -> u64 {
        self.module.as_ref().map_or(0, |module| module.bias())
    }

    fn is_code(&self, address: Address) -> bool {
        let text = self.modules.at(address).and_then(|it| it.section(".text").map(|text| (text.address, text.size)));
        text.is_some_and(|(start, size)| address - start < size)
    }

    /// The declarations of exactly this path if there are any, and else those whose path ends in it.
    fn find(&self, name: &str) -> Vec<(String, Declaration)> {
        let mut found = self.declarations.as_ref().map(|it| it.find(name)).unwrap_or_default();
        if found.iter().any(|(path, _)| path == name) {
            found.retain(|(path, _)| path == name);
        }
        found
    }

    /// A symbol of the VM's own module, or else one that another module exports.
    fn symbol(&self, name: &str) -> Result<Option<Range<Address>>, String> {
        let range = |symbol: Symbol<'_>| symbol.address..symbol.address + symbol.size;
        let last = name.rsplit("::").next().unwrap_or(name);
        let read =
            || self.module.iter().flat_map(|it| it.symbols()).map(|it| (it.name.to_owned(), range(it))).collect();
        let own = self.symbols.get_or_init(read).iter();
        let mut found: Vec<_> = own.clone().filter(|(symbol, _)| symbol == name).collect();
        if found.is_empty() {
            found.extend(own.filter(|(symbol, _)| symbol.contains(last) && ends_in(&source_name(symbol), name)));
        }
        if found.iter().any(|(_, place)| place.start != found[0].1.start) {
            return Err(ambiguous(name, found.into_iter().map(|(symbol, _)| format!("`{symbol}`"))));
        }
        let exported = || self.modules.all().iter().find_map(|module| module.exported(name).map(range));
        Ok(found.first().map(|(_, place)| place.clone()).or_else(exported))
    }

    /// Says that there is no such name, and which are near it. `also` has the description's own names.
    pub(super) fn unknown(&self, what: &str, name: &str, also: &[&str]) -> String {
        let Some(module) = &self.module else { return format!("there is no {what} `{name}`") };
        let symbols: Vec<_> = module.symbols().map(|symbol| source_name(symbol.name)).collect();
        let declared = self.declarations.iter().flat_map(Declarations::names);
        let known = declared.chain(symbols.iter().map(String::as_str)).chain(also.iter().copied());
        let advice = suggest(name, known).unwrap_or_else(|| {
            match (self.declarations.is_some(), module.has_symtab()) {
                (true, _) => "if the compiler inlined or dropped it, tell it not to",
                (false, true) => "it has no DWARF, so only its symbols are known; build it with -g",
                (false, false) => "it is stripped; build it with -g, or install its debug file",
            }
            .into()
        });
        format!("there is no {what} `{name}` in {}: {advice}", module.name())
    }
}

/// A symbol's name without its mangling, its parameters, or the suffix of a compiler's only clone of it.
fn source_name(symbol: &str) -> String {
    let clone = [".constprop.", ".isra.", ".lto_priv.", ".llvm."].iter().filter_map(|it| symbol.find(it)).min();
    let name = demangle(&symbol[..clone.filter(|_| !symbol.contains(".cold")).unwrap_or(symbol.len())]);
    let name = name.replace("(anonymous namespace)::", "");
    name.split('(').next().filter(|_| !symbol.contains(".cold")).unwrap_or(&name).to_owned()
}

fn ambiguous(name: &str, rivals: impl Iterator<Item = String>) -> String {
    let mut rivals: Vec<_> = rivals.collect();
    rivals.sort();
    rivals.dedup();
    match rivals.len() {
        1 => format!("several files define `{name}`: rename one, or give its address as `bias + OFFSET`"),
        _ => format!("`{name}` is ambiguous: write one of {}", rivals[..rivals.len().min(8)].join(", ")),
    }
}
