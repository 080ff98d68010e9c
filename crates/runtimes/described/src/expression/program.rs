//! What the names in a description stand for: the VM's DWARF first, and then its symbols.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use tospace_expression::Binary;
use tospace_heap::suggest;
use tospace_symbols::{
    Declaration, Declarations, Layout, Module, Modules, Symbol, ThreadStorage, TypeRef, demangle, ends_in,
};
use tospace_target::Address;

use super::typed::Value;
use super::{Local, Node};
use crate::threads::Code;

/// The module that holds a VM, among the target's others.
pub(crate) struct Program<'a> {
    modules: &'a Modules,
    module: Option<Arc<Module>>,
    declarations: Option<Declarations>,
    /// The module's own, read once: a description may name hundreds.
    symbols: OnceCell<Vec<(String, Range<Address>)>>,
    /// Those that the description gives for a stripped build.
    pub given: Vec<(String, Range<Address>)>,
    storage: OnceCell<Option<ThreadStorage>>,
}

impl<'a> Program<'a> {
    pub fn new(modules: &'a Modules, module: Option<Arc<Module>>) -> Self {
        let (declarations, (symbols, given, storage)) =
            (module.as_deref().and_then(Declarations::of), Default::default());
        Self { modules, module, declarations, symbols, given, storage }
    }

    /// How to find the thread-local variables, if one has been named.
    pub fn storage(&self) -> Option<ThreadStorage> {
        *self.storage.get()?
    }

    /// A variable, a constant, or a function's address.
    pub(super) fn value(&self, name: &str) -> Result<Option<Value>, String> {
        let mut found = self.find(name);
        found.retain(|(_, declaration)| !matches!(declaration, Declaration::Type(_)));
        // After link-time optimisation, a variable has one entry with its name and another with its place.
        let is_placed = |it: &Declaration| matches!(it, Declaration::Variable { .. } | Declaration::ThreadLocal { .. });
        if found.iter().any(|(_, declaration)| is_placed(declaration)) {
            found.retain(|(_, declaration)| *declaration != Declaration::Unplaced);
        }
        let identity = |declaration: &Declaration| match *declaration {
            Declaration::Variable { address, .. } => Some(address.0),
            Declaration::Constant(value) | Declaration::ThreadLocal { offset: value, .. } => Some(value),
            _ => None,
        };
        if found.iter().any(|(_, other)| identity(other) != identity(&found[0].1)) {
            return Err(ambiguous(name, found.into_iter().map(|(path, _)| path)));
        }
        Ok(match found.first().map(|&(_, declaration)| declaration) {
            Some(Declaration::Variable { address, of }) => Some(Value::place(self.variable(address), of)),
            Some(Declaration::ThreadLocal { offset, of }) => Some(Value::place(self.thread_local(name, offset)?, of)),
            Some(Declaration::Constant(value)) => Some(Value::Number(Node::Constant(value))),
            Some(_) => {
                return Err(format!(
                    "`{name}` has no address: the compiler took it apart. Reach it through another variable, or \
                     build with less optimisation"
                ));
            }
            None => self.untyped(name)?,
        })
    }

    /// What a name stands for, if the DWARF has no variable or constant of that name.
    fn untyped(&self, name: &str) -> Result<Option<Value>, String> {
        if let Some(Range { start, end }) = self.symbol(name)? {
            return Ok(Some(match self.is_code(start) {
                true => Value::Function(name.into(), Some(start)),
                false => Value::Symbol(self.variable(start), end - start),
            }));
        }
        if let Some((offset, size)) = self.module.as_ref().and_then(|module| module.thread_local(name)) {
            return Ok(Some(Value::Symbol(self.thread_local(name, offset)?, size)));
        }
        Ok((!self.copies(name, None)?.is_empty()).then(|| Value::Function(name.into(), None)))
    }

    /// Where a variable of the module is. By a copy relocation, one that a library exports may lie in the executable.
    fn variable(&self, address: Address) -> Node {
        let copy = || {
            let executable = self.modules.executable()?;
            let library = self.module.as_ref().filter(|module| !Arc::ptr_eq(module, &executable))?;
            let name = library.symbol_at(address)?.name;
            library.exported(name).filter(|symbol| symbol.address == address)?;
            Some(executable.exported(name)?.address)
        };
        Node::Constant(copy().unwrap_or(address).0)
    }

    fn thread_local(&self, name: &str, offset: u64) -> Result<Node, String> {
        let storage = self.storage.get_or_init(|| ThreadStorage::of(self.modules, self.module.as_ref()?));
        storage.map(|_| Node::Local(Local::ThreadBlock).with(Binary::Add, offset)).ok_or_else(|| {
            format!("`{name}` is thread-local, in a library that uses TLS descriptors: build it with -mtls-dialect=gnu")
        })
    }

    /// The function that has a name and perhaps an address, and then each copy that was inlined into another.
    pub(super) fn copies(&self, name: &str, address: Option<Address>) -> Result<Vec<Code>, String> {
        let mut inlined = self.declarations.as_ref().map(|it| it.find_inlined(name)).unwrap_or_default();
        if let Some(address) = address {
            // The symbol says which function is meant. A copy in that function, or in a part split off it, is no call.
            let module = self.modules.at(address);
            let symbol = |at| Some(source_name(module.as_ref()?.symbol_at(at)?.name));
            let own = symbol(address).unwrap_or_default();
            let is_its_own = |at| symbol(at).is_some_and(|it| it.split('.').next() == Some(&own));
            inlined.retain(|(path, copy)| *path == own && !is_its_own(copy.entry));
        } else if inlined.iter().any(|(path, _)| *path != inlined[0].0) {
            return Err(ambiguous(name, inlined.into_iter().map(|(path, _)| path)));
        }
        inlined.sort_by_key(|(_, copy)| copy.entry);
        inlined.dedup_by_key(|(_, copy)| copy.entry);
        let inlined =
            inlined.into_iter().map(|(_, it)| Code { entry: it.entry, ranges: it.ranges.into(), is_inlined: true });
        Ok(address.and_then(|address| self.code_at(address)).into_iter().chain(inlined).collect())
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

    /// The code from an address to the end of its function.
    pub(super) fn code_at(&self, entry: Address) -> Option<Code> {
        let module = self.modules.at(entry).filter(|_| self.is_code(entry))?;
        let given = self.given.iter().find(|(_, range)| range.contains(&entry)).map(|(_, range)| range.end);
        let end = given.or_else(|| module.symbol_at(entry).map(|symbol| symbol.address + symbol.size.max(1)));
        Some(Code { entry, ranges: Arc::new([entry..end.unwrap_or(entry + 1)]), is_inlined: false })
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
        if found.is_empty() {
            found.extend(self.declarations.iter().flat_map(|it| it.find_statics(name)));
        }
        if found.iter().any(|(path, _)| path == name) {
            found.retain(|(path, _)| path == name);
        }
        found
    }

    /// A symbol of the VM's own module, or else one that another module exports.
    fn symbol(&self, name: &str) -> Result<Option<Range<Address>>, String> {
        let range = |symbol: Symbol<'_>| symbol.address..symbol.address + symbol.size;
        if let Some((_, range)) = self.given.iter().find(|(given, _)| given == name) {
            return Ok(Some(range.clone()));
        }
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
                (true, _) => {
                    "for a static variable of a function write FUNCTION::NAME; or else the compiler dropped it"
                }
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
