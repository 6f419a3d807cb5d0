//! The report as a picture: the grant by pool size, and the soak over time.

use crate::report::{Report, Sample, rounded};

const WIDTH: f64 = 170.0;
const HEIGHT: f64 = 150.0;

struct Panel {
    title: &'static str,
    x_label: &'static str,
    logarithmic: bool,
    series: Vec<(&'static str, Vec<(f64, f64)>)>,
}

pub fn draw(report: &Report) -> String {
    let grants = |time: fn(&(i32, f64, f64)) -> f64| report.grants.iter().map(|g| (g.0.into(), time(g))).collect();
    let soak = |title, value: fn(&Sample) -> f64| Panel {
        title,
        x_label: "minutes",
        logarithmic: false,
        series: vec![("", report.soak.iter().map(|sample| (sample.seconds / 60.0, value(sample))).collect())],
    };
    let panels = [
        Panel {
            title: "Grant at 90% full, ms",
            x_label: "slots (log scales)",
            logarithmic: true,
            series: vec![("sandpool", grants(|g| g.1)), ("upsert per vmid", grants(|g| g.2))],
        },
        soak("Soak: memory, MiB", |sample| sample.memory_mib),
        soak("Soak: open files", |sample| sample.open_files),
        soak("Soak: lease table, KiB", |sample| sample.table_kib),
    ];
    let measured = panels.iter().filter(|panel| !panel.series[0].1.is_empty());
    let body: String = measured.zip(0..).map(|(panel, index)| panel.draw(55 + 240 * index)).collect();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 970 230' font-family='sans-serif' font-size='12'>\n\
         <rect width='970' height='230' fill='white'/>\n{body}</svg>\n"
    )
}

impl Panel {
    fn draw(&self, left: i32) -> String {
        let points = || self.series.iter().flat_map(|(_, points)| points);
        let bounds = |values: Vec<f64>| {
            let (low, high) = values.iter().fold((f64::MAX, 0.0), |(low, high), v| (v.min(low), v.max(high)));
            (if self.logarithmic { low } else { 0.0 }, high)
        };
        let (x, y) = (bounds(points().map(|p| p.0).collect()), bounds(points().map(|p| p.1).collect()));
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        let share = |value, (low, high)| (scale(value) - scale(low)) / (scale(high) - scale(low));
        let place = |point: &(f64, f64)| (WIDTH * share(point.0, x), HEIGHT * (1.0 - share(point.1, y)));
        let text = |x: f64, y: f64, anchor: &str, text: &str| {
            format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}'>{text}</text>\n")
        };
        let mut svg = format!("<path d='M0 0V{HEIGHT}H{WIDTH}' fill='none' stroke='gray'/>\n");
        svg += &text(WIDTH / 2.0, -16.0, "middle", self.title);
        svg += &text(WIDTH / 2.0, HEIGHT + 34.0, "middle", self.x_label);
        svg += &(text(-5.0, 4.0, "end", &rounded(y.1)) + &text(-5.0, HEIGHT, "end", &rounded(y.0)));
        svg += &text(0.0, HEIGHT + 16.0, "middle", &rounded(x.0.round()));
        svg += &text(WIDTH, HEIGHT + 16.0, "middle", &rounded(x.1.round()));
        for ((name, points), colour) in self.series.iter().zip(["#1565c0", "#c62828"]) {
            let line: Vec<_> = points.iter().map(place).map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
            svg += &format!("<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>\n", line.join(" "));
            let label = text(5.0, place(&points[points.len() / 2]).1 - 14.0, "start", name);
            svg += &format!("<g fill='{colour}'>{label}</g>\n");
        }
        format!("<g transform='translate({left} 35)'>\n{svg}</g>\n")
    }
}
