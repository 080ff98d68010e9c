//! `check.run`, which has a program of its own and leaves the session's target alone.

use tospace_protocol::{CheckParams, Checked, Error};

use crate::request::Request;

pub fn run(request: &Request, params: CheckParams) -> Result<Checked, Error> {
    tospace_check::check(&params, &request.job)
}
