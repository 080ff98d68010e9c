//! What objects hold and what threads do, through the shipped binary, against what each program says of itself.

mod collections;
mod threads;
mod waste;

/// Makes one test of `$check(jdk)` for each JDK.
macro_rules! on_each_jdk {
    ($check:ident) => {
        $crate::on_each_jdk!($check: jdk_8 8, jdk_11 11, jdk_17 17, jdk_21 21, jdk_25 25);
    };
    ($check:ident: $($name:ident $jdk:literal),*) => {
        mod $check {
            $(#[test]
            fn $name() {
                super::$check($jdk);
            })*
        }
    };
}
pub(crate) use on_each_jdk;
